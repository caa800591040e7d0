# Sandpit on one host: deploy/compose/make-env.sh && docker compose up --build --detach --scale worker=3
# The variables below go in .env, and anything else in docker-compose.override.yml. An empty port picks a free one.
# Passwords become part of URLs, so keep to letters and digits. Postgres reads its own only when its volume is new.
# SANDPIT_DOCKER_CONFIG is the absolute path of a folder with a config.json of logins; the image has no credential helpers.
# The image for NATS must have wget.
version: "2.4"

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "3"}

x-health: &health
  interval: 5s
  timeout: 10s
  retries: 3
  start_period: 5m

x-sandpit: &sandpit
  <<: *service
  image: ${SANDPIT_IMAGE:-sandpit:local}
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  depends_on:
    nats: {condition: service_healthy}
    postgres: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8080/readyz"]

x-settings: &settings
  SANDPIT_NATS_URL: nats://sandpit:${SANDPIT_NATS_PASSWORD:?run deploy/compose/make-env.sh}@nats:4222
  SANDPIT_DATABASE_URL: postgres://sandpit:${SANDPIT_POSTGRES_PASSWORD:?run deploy/compose/make-env.sh}@postgres:5432/sandpit?sslmode=disable
  SANDPIT_LISTEN: 0.0.0.0:8080
  # These are passed on if they are set.
  SANDPIT_DEPLOYMENT:
  SANDPIT_QUEUES:
  SANDPIT_SLOTS:
  SANDPIT_RUNTIME:
  SANDPIT_RUNTIMES:
  SANDPIT_CELLS:
  SANDPIT_RUNSC_PLATFORM:
  SANDPIT_WARM:
  SANDPIT_IMAGE_ALLOW:
  SANDPIT_FORBID_USER:
  SANDPIT_FORBID_WRITABLE_ROOT:
  SANDPIT_IMAGES_MAX_MB:
  SANDPIT_IMAGE_PULL_TIMEOUT:
  SANDPIT_LAYERS_MAX_MB:
  SANDPIT_LAYER_CACHE_MB:
  SANDPIT_EGRESS_ALLOW:
  SANDPIT_EGRESS_PRIVATE:

services:
  nats:
    <<: *service
    image: ${SANDPIT_NATS_IMAGE:-nats:2.12-alpine}
    command: [nats-server, --config, /etc/nats/sandpit.conf]
    environment:
      # The server parses this value; the inner quotes keep it a string.
      PASSWORD: '"${SANDPIT_NATS_PASSWORD:?run deploy/compose/make-env.sh}"'
    volumes:
      - ./deploy/compose/nats.conf:/etc/nats/sandpit.conf:ro
      - nats:/data
    ports: ["127.0.0.1:${SANDPIT_NATS_PORT-4222}:4222"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  postgres:
    <<: *service
    image: ${SANDPIT_POSTGRES_IMAGE:-postgres:17}
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: sandpit
      POSTGRES_PASSWORD: ${SANDPIT_POSTGRES_PASSWORD:?run deploy/compose/make-env.sh}
      PGDATA: /var/lib/postgresql/data/cluster
    volumes: ["postgres:/var/lib/postgresql/data"]
    ports: ["127.0.0.1:${SANDPIT_POSTGRES_PORT-5432}:5432"]
    shm_size: 256m
    stop_signal: SIGINT
    stop_grace_period: 1m
    healthcheck:
      <<: *health
      # Over TCP, because the server that sets up a new cluster answers on the socket.
      test: [CMD, pg_isready, -q, -h, 127.0.0.1, -U, sandpit]

  # Sandboxes are containers beside the worker, on the host's daemon. The socket makes it as good as root there.
  worker:
    <<: *sandpit
    command: [worker]
    environment:
      <<: *settings
      # Only workers need it.
      SANDPIT_SECRETS_KEY:
    volumes:
      - ${SANDPIT_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # Replicas share this, so that only one of them builds or pulls an image that is missing.
      - cache:/root/.cache
      # Logins for registries.
      - ${SANDPIT_DOCKER_CONFIG:-logins}:/root/.docker:ro
    stop_grace_period: 90s

  janitor:
    <<: *sandpit
    command: [janitor, --schedule, "@every 30s"]
    environment: *settings
    volumes: ["${SANDPIT_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock"]
    read_only: true

  gateway:
    <<: *sandpit
    command: [serve]
    environment: *settings
    ports: ["127.0.0.1:${SANDPIT_HTTP_PORT-8080}:8080"]
    # Large requests wait here until they are whole.
    volumes: ["uploads:/tmp"]
    user: "65534:65534"
    cap_drop: [ALL]
    read_only: true

volumes:
  nats:
  postgres:
  cache:
  logins:
  uploads:
