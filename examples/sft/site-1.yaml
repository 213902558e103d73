id: 1
listen: 127.0.0.1:7411
neighbours: {0: "127.0.0.1:7410"}
