# Laid over compose.site.yaml, this builds the CUDA variant and gives the site one GPU.
services:
  site:
    image: fedunlearn-site:cuda
    build:
      args: [TORCH=cuda]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
