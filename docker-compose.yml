# `docker compose up` trains the `table` template on three CPU clients, over Mosquitto with a login.
# The dashboard is at http://127.0.0.1:8470, and its password is
# `docker compose exec coordinator cat /srv/state/dashboard.token`.
# Containers cannot reach Metal: docs/how-to/deployment.md shows how Macs join this federation natively.
# `restart: on-failure` would not bring a container back when Docker restarts. `unless-stopped` does, but it also
# restarts one that has finished, so the coordinator and the clients --stay.

x-fedmlx: &fedmlx
  build:
    context: .
    dockerfile: coordinator/Dockerfile

x-client: &client
  <<: *fedmlx
  working_dir: /srv/task
  volumes:
    - task:/srv/task:ro
    - invite:/srv/invite:ro
    - homes:/srv/homes
  depends_on:
    setup:
      condition: service_completed_successfully
  restart: unless-stopped
  command:
    - sh
    - -c
    - >-
      exec fedmlx client --invite "$$(cat /srv/invite/code)" --task task:task
      --data "data/$$SITE.csv" --name "$$SITE" --home "/srv/homes/$$SITE" --stay

x-federation: &federation
  - ./coordinator/fedmlx.toml:/srv/federation/fedmlx.toml:ro
  - ./coordinator/setup.sh:/srv/federation/setup.sh:ro
  - login:/srv/login:ro
  - task:/srv/task
  - invite:/srv/invite
  - state:/srv/state

services:
  login:
    image: eclipse-mosquitto:2.0
    command: [sh, /srv/mosquitto/login.sh]
    volumes:
      - ./coordinator/mosquitto:/srv/mosquitto:ro
      - login:/srv/login

  mosquitto:
    image: eclipse-mosquitto:2.0
    command: [mosquitto, -c, /srv/mosquitto/mosquitto.conf]
    volumes:
      - ./coordinator/mosquitto:/srv/mosquitto:ro
      - login:/srv/login:ro
    ports:
      - "${FEDMLX_BIND:-127.0.0.1}:1883:1883"
    depends_on:
      login:
        condition: service_completed_successfully
    restart: unless-stopped

  setup:
    <<: *fedmlx
    command: [sh, /srv/federation/setup.sh]
    volumes: *federation
    depends_on:
      login:
        condition: service_completed_successfully

  coordinator:
    <<: *fedmlx
    command:
      - fedmlx
      - coordinator
      - /srv/federation
      - --state=/srv/state
      - --stay
      - --dashboard=0.0.0.0:8470
      - --dashboard-token-file=/srv/state/dashboard.token
    ports:
      - "127.0.0.1:8470:8470"
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8470/healthz')"]
      interval: 10s
      timeout: 5s
      start_period: 2m
    environment:
      PYTHONPATH: /srv/task
    volumes: *federation
    depends_on:
      setup:
        condition: service_completed_successfully
    restart: unless-stopped

  campus:
    <<: *client
    environment:
      SITE: campus

  city:
    <<: *client
    environment:
      SITE: city

  coast:
    <<: *client
    environment:
      SITE: coast

volumes:
  homes:
  invite:
  login:
  state:
  task:
