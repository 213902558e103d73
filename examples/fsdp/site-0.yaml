id: 0
listen: 127.0.0.1:7490
neighbours: {1: "127.0.0.1:7491"}
