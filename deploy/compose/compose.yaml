# portleak with Prometheus, Alertmanager and Grafana, for one Docker host. From this directory:
#
#   cargo xtask image --arch amd64 --output image.tar && docker load --input image.tar
#   echo GRAFANA_PASSWORD=... > .env
#   docker compose up --detach
#
# Everything shares the host's network and listens on loopback. So nothing is exposed, and none of it
# depends on Docker's port publishing, which is what breaks when ports leak.
name: portleak

x-service: &service
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  portleak:
    <<: *service
    image: localhost/portleak:0.3.0
    pull_policy: never
    pid: host
    read_only: true
    # docs/kubernetes.md says what each is for. Add KILL to let `reclaim` end other users' processes.
    cap_add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, NET_ADMIN]
    # Docker's AppArmor profile and SELinux type both forbid looking into the host's processes.
    security_opt: ["no-new-privileges:true", "apparmor:unconfined", "label:disable"]
    # Before Linux 5.11, BPF maps count as locked memory.
    ulimits: {memlock: -1}
    mem_limit: 192m
    environment:
      PORTLEAK_RECLAIM: disabled
    volumes:
      - /run/portleak:/run/portleak
      - /var/lib/portleak:/var/lib/portleak
      # The config file, and the file that pauses automatic reclaim.
      - /etc/portleak:/etc/portleak:ro

  prometheus:
    <<: *service
    image: docker.io/prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro,z
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro,z
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: docker.io/prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yaml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address=
    volumes:
      - ./alertmanager.yaml:/etc/alertmanager/alertmanager.yaml:ro,z
      - alertmanager:/alertmanager

  grafana:
    <<: *service
    image: docker.io/grafana/grafana:12.1.1
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?put a password for the admin of Grafana in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/portleak-node.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/portleak.yaml:ro,z
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/portleak.yaml:ro,z
      - ../../dashboards:/etc/grafana/dashboards:ro,z
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  alertmanager:
  grafana:
