# A farm in a container; see docs/operating/deploying.md. BASE is any Debian or Ubuntu with Python 3.10 or later.
ARG BASE=docker.io/library/python:3.12-slim
FROM ${BASE}

# Simulators, such as --build-arg PIP="gymnasium[mujoco] ale-py" --build-arg APT=libosmesa6
ARG APT=""
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini ${APT} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home farm \
    && install -d -o farm -g farm -m 700 /var/lib/envfarm

ARG PIP=""
ARG PIP_OPTIONS=""
COPY . /src
RUN set -f && python3 -m venv /opt/envfarm \
    && /opt/envfarm/bin/pip install --no-cache-dir ${PIP_OPTIONS} /src ${PIP} \
    && install /src/deploy/farm-service /opt/envfarm/bin/

ENV PATH=/opt/envfarm/bin:${PATH} FARM_STATE_DIR=/var/lib/envfarm
USER 10001
WORKDIR /home/farm
EXPOSE 20099
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s CMD ["farm-service", "ping"]
# tini reaps the keepers that outlive a crashed daemon. -s lets it do so under `--init` too.
ENTRYPOINT ["tini", "-s", "--", "farm-service"]
CMD ["serve"]
