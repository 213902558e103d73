# The papers' own figures, by sweep, row and column: accuracy, and then attack success.
auditing-gtsrb:
  mean: {scale-free: [78.7, 59.9], random-regular: [79.4, 72.6]}
  multi-krum: {scale-free: [76.0, 67.2], random-regular: [74.9, 76.5]}
  trimmed-mean: {scale-free: [78.3, 26.9], random-regular: [78.8, 22.1]}
  cos-l2: {scale-free: [67.0, 20.3], random-regular: [61.3, 18.0]}
  flame: {scale-free: [73.7, 9.9], random-regular: [72.8, 13.7]}
  mab, random places: {scale-free: [84.2, 12.7], random-regular: [85.8, 11.1]}
  mab: {scale-free: [85.0, 4.1], random-regular: [85.7, 5.0]}
auditing-pubmed:
  mean: {Result: [71.1, 59.4]}
  mab: {Result: [70.7, 9.9]}
swb-cifar10: &swb
  mean: {none: [65.8], label-flip: [36.3], sign-flip: [25.1], gaussian: [60.7], alie: [34.6], ipm: [37.8]}
  median: {none: [61.8], label-flip: [36.7], sign-flip: [33.2], gaussian: [54.5], alie: [30.4], ipm: [9.7]}
  fltrust: {none: [58.5], label-flip: [55.3], sign-flip: [54.0], gaussian: [53.9], alie: [54.6], ipm: [54.2]}
  swb: {none: [60.6], label-flip: [40.5], sign-flip: [37.1], gaussian: [51.0], alie: [20.5], ipm: [9.2]}
  swb-dm: {none: [52.2], label-flip: [42.3], sign-flip: [35.0], gaussian: [43.5], alie: [39.6], ipm: [19.0]}
swb-differences: *swb
