# docker compose up --build                  the service and a worker on the CPU
# docker compose --profile gpu up --build    also a worker on this machine's NVIDIA GPUs
#
# The service has no keys, so it listens only on 127.0.0.1. The containers share the host's network
# to reach it there, and nothing is open to other machines.

x-container: &container
  build: .
  network_mode: host
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  cap_drop: [ALL]

x-environment: &environment
  TRAINPORT_URL: http://127.0.0.1:${TRAINPORT_PORT:-8000}
  TRAINPORT_DATA_DIR: /data

x-worker: &worker
  <<: *container
  command: [trainport, worker]
  # This also stops the workers first, while the service can still take their checkpoints.
  depends_on:
    service: {condition: service_healthy}
  stop_grace_period: 2m
  shm_size: 2gb # NCCL needs more than Docker's 64 MB.
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import os, sys, trainport
        present = [w.name for w in trainport.Client().workers() if w.status != "offline"]
        sys.exit(os.environ["TRAINPORT_NAME"] not in present)
    interval: 15s
    timeout: 10s
    start_period: 2m

services:
  service:
    <<: *container
    command: [trainport, serve]
    environment:
      <<: *environment
      TRAINPORT_HOST: 127.0.0.1
      TRAINPORT_PORT: ${TRAINPORT_PORT:-8000}
    volumes: ["service-data:/data"]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import trainport; trainport.Client().health()"]
      interval: 10s
      timeout: 10s
      start_period: 1m

  worker:
    <<: *worker
    environment:
      <<: *environment
      TRAINPORT_NAME: cpu
    volumes: ["worker-data:/data"]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    environment:
      <<: *environment
      TRAINPORT_NAME: gpu
    volumes: ["gpu-worker-data:/data"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  service-data:
  worker-data:
  gpu-worker-data:
