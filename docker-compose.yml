# docker compose up --build                        the service and a worker on the CPU
# docker compose --profile gpu up --build          also a worker on this machine's NVIDIA GPUs
# docker compose exec service cat /data/admin.key  the key that was made at the first start
#
# docs/docker.md has the rest, and the settings of the `postgres` and `s3` profiles.

x-container: &container
  build: .
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  cap_drop: [ALL]

x-environment: &environment
  TRAINPORT_URL: http://service:8000
  TRAINPORT_DATA_DIR: /data
  TRAINPORT_ALLOW_CODE: "${TRAINPORT_ALLOW_CODE:-false}"
  WORKER_KEY: /keys/worker.key

x-worker-environment: &worker-environment
  <<: *environment
  HF_TOKEN: "${HF_TOKEN:-}"

x-worker: &worker
  <<: *container
  command: [sh, -ec, 'TRAINPORT_API_KEY=$$(cat "$$WORKER_KEY") exec trainport worker']
  # This also stops the workers first, while the service can still take their checkpoints.
  depends_on:
    service: {condition: service_healthy}
  stop_grace_period: 2m
  shm_size: 2gb # NCCL needs more than Docker's 64 MB.
  healthcheck: # The worker touches this file whenever the service answers it.
    test: [CMD, sh, -c, 'find "$$TRAINPORT_DATA_DIR"/workers/*/heartbeat -mmin -1 | grep -q .']
    interval: 10s
    timeout: 10s
    start_period: 2m

services:
  service:
    <<: *container
    command:
      - sh
      - -ec
      - |
        if [ -n "$$PGPASSWORD" ] && [ -z "$$TRAINPORT_DATABASE_URL" ]; then
          echo "Set TRAINPORT_DATABASE_URL=postgresql://trainport@postgres/trainport too." >&2
          exit 2
        fi
        if [ -n "$$S3_SECRET" ]; then
          export TRAINPORT_STORAGE=s3://trainport AWS_ENDPOINT_URL=http://seaweedfs:8333
          export AWS_ACCESS_KEY_ID=trainport AWS_SECRET_ACCESS_KEY="$$S3_SECRET"
        fi
        unset S3_SECRET
        umask 077
        admin_key="$$TRAINPORT_DATA_DIR/admin.key"
        # PostgreSQL may still be starting.
        until known=$$(trainport keys list --json); do sleep 2; done
        # The files of another database's keys are of no use to this one.
        if [ "$$known" = "[]" ]; then rm -f "$$admin_key" "$$WORKER_KEY"; fi
        mkdir -p "$$TRAINPORT_DATA_DIR"
        [ -s "$$admin_key" ] || trainport keys create admin --role admin --allow-code > "$$admin_key"
        [ -s "$$WORKER_KEY" ] || trainport keys create compose --role worker > "$$WORKER_KEY"
        exec trainport serve
    environment:
      <<: *environment
      TRAINPORT_HOST: 0.0.0.0
      TRAINPORT_URL: http://127.0.0.1:8000 # For commands that run in this container.
      TRAINPORT_DATABASE_URL: "${TRAINPORT_DATABASE_URL:-}"
      TRAINPORT_MLFLOW_URL: "${TRAINPORT_MLFLOW_URL:-}"
      TRAINPORT_MLFLOW_EXPERIMENT: "${TRAINPORT_MLFLOW_EXPERIMENT:-}"
      MLFLOW_TRACKING_USERNAME: "${MLFLOW_TRACKING_USERNAME:-}"
      MLFLOW_TRACKING_PASSWORD: "${MLFLOW_TRACKING_PASSWORD:-}"
      MLFLOW_TRACKING_TOKEN: "${MLFLOW_TRACKING_TOKEN:-}"
      PGPASSWORD: "${POSTGRES_PASSWORD:-}"
      S3_SECRET: "${S3_SECRET:-}" # Until the bucket is up, the service exits and is started again.
    ports: ["127.0.0.1:${TRAINPORT_PORT:-8000}:8000"]
    networks: [default, database]
    volumes: ["service-data:/data", "worker-key:/keys"]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import trainport; trainport.Client().health(live=True)"]
      interval: 10s
      timeout: 10s
      start_period: 2m

  worker:
    <<: *worker
    environment:
      <<: *worker-environment
      TRAINPORT_NAME: cpu
    volumes: ["worker-data:/data", "worker-key:/keys:ro"]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    environment:
      <<: *worker-environment
      TRAINPORT_NAME: gpu
    volumes: ["gpu-worker-data:/data", "worker-key:/keys:ro"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  postgres:
    image: postgres:17
    profiles: [postgres]
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    # Asked to stop, it serves on until the service has gone. `depends_on` would order the two, but
    # before Compose 2.20 it cannot name a container whose profile may be off.
    command:
      - sh
      - -c
      - |
        has_clients() {
          psql --username "$$POSTGRES_USER" --tuples-only --command "
            SELECT 'connected' FROM pg_stat_activity WHERE backend_type = 'client backend'
            AND datname = current_database() AND pid <> pg_backend_pid()" | grep -q connected
        }
        stop() {
          while has_clients; do echo "Waiting for the service to disconnect."; sleep 1; done
          kill -INT "$$server"
          wait "$$server"
          exit "$$?"
        }
        trap stop INT TERM
        docker-entrypoint.sh postgres &
        server=$$!
        wait "$$server"
    stop_grace_period: 3m # The workers' time, the service's, and its own.
    environment:
      POSTGRES_USER: trainport
      POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:-}" # The image refuses to start without one.
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, trainport]
      interval: 10s
      timeout: 10s
      start_period: 1m
    networks: [database]
    volumes: ["postgres-data:/var/lib/postgresql/data"]

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    profiles: [s3]
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    # Only the S3 gateway asks for a key, so the parts behind it stay on the container's loopback.
    # Its own gRPC port, which asks for none, cannot be kept there: see docs/docker.md.
    # Like PostgreSQL it serves on until the service has gone, and so takes the last checkpoints.
    entrypoint:
      - sh
      - -c
      - |
        if [ -z "$$AWS_SECRET_ACCESS_KEY" ]; then echo "Set S3_SECRET." >&2; exit 2; fi
        stop() {
          while wget -q -T 5 -O /dev/null "$$SERVICE_URL/healthz?live=true"; do sleep 1; done
          kill "$$server"
          wait "$$server"
          exit 0
        }
        trap stop INT TERM
        weed server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none \
          -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0 \
          -volume.preStopSeconds=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 &
        server=$$!
        until wget -q -O /dev/null http://127.0.0.1:8333/healthz; do
          kill -0 "$$server" || exit 1
          sleep 0.5
        done
        weed_shell() { echo "$$1" | weed shell -master=127.0.0.1:9333; }
        weed_shell s3.bucket.list | grep -qw trainport || weed_shell "s3.bucket.create -name trainport"
        wait "$$server"
    stop_grace_period: 3m
    environment:
      AWS_ACCESS_KEY_ID: trainport
      AWS_SECRET_ACCESS_KEY: "${S3_SECRET:-}"
      SERVICE_URL: http://service:8000
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 10s
      timeout: 10s
      start_period: 1m
    volumes: ["seaweedfs-data:/data"]

networks:
  database: {internal: true} # Out of the reach of workers, and so of users' code.

volumes:
  service-data:
  worker-key:
  worker-data:
  gpu-worker-data:
  postgres-data:
  seaweedfs-data:
