"""The Flower ClientApp: what runs at each site."""
