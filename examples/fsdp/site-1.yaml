id: 1
listen: 127.0.0.1:7491
neighbours: {0: "127.0.0.1:7490"}
