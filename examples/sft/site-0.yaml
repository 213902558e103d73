id: 0
listen: 127.0.0.1:7410
neighbours: {1: "127.0.0.1:7411"}
