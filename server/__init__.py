"""The Flower ServerApp: rounds, requests, evaluation on the server's data, guard and commit."""
