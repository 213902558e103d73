id: 0
listen: 127.0.0.1:7420
neighbours: {1: "127.0.0.1:7421"}
