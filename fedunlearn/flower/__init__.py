"""The pieces that any Flower app can use: message schemas, a client handler, a routing call."""
