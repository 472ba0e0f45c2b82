# A coordinator, a job on two containers, Prometheus, and Grafana on port 3000:
#
#   echo "SHARDKEEP_TOKEN=$(openssl rand -hex 32)" >.env && docker compose up --build
name: shardkeep

x-shardkeep: &shardkeep
  image: shardkeep
  pull_policy: never
  environment:
    SHARDKEEP_TOKEN: ${SHARDKEEP_TOKEN:?Set it to a secret, such as from openssl rand -hex 32}

services:
  coordinator:
    <<: *shardkeep
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: >-
      shardkeep-coordinator --listen=0.0.0.0:7470 --metrics-port=7471
      --state=/var/lib/shardkeep/state.db
    volumes: ["state:/var/lib/shardkeep"]
    restart: unless-stopped

  members:
    <<: *shardkeep
    command: >-
      shardkeep run --nproc=1 --nnodes=2 --job=gpt --coordinator=coordinator:7470
      /opt/shardkeep/examples/gpt.py --steps=100000 --resilient
    deploy: {replicas: 2}
    depends_on: [coordinator]
    restart: on-failure:20

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/shardkeep/files/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/shardkeep-job.json
    volumes:
      - ./grafana-datasources.yml:/etc/grafana/provisioning/datasources/shardkeep.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/shardkeep.yml:ro
      - ../helm/shardkeep/files/dashboards:/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  state:
