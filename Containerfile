# The agent's image. `make image` builds it; so does `docker build --file Containerfile .`
ARG BASE=debian:12-slim

FROM $BASE AS system
RUN export DEBIAN_FRONTEND=noninteractive \
    && apt-get update -qq \
    && apt-get upgrade -qq \
    && apt-get install -qq --no-install-recommends \
        iproute2 iptables linux-libc-dev mount nftables python3 python3-bpfcc

FROM system AS build
RUN DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends gcc libc6-dev python3-pip python3-venv
# LLVM links libxml2, and so ICU's 30 MB of locales, which compiling never reads. An empty library stands in.
RUN echo 'const char icudt72_dat[64];' \
    | gcc -x c -shared -nostdlib -Wl,-soname,libicudata.so.72 -o /opt/libicudata.so.72.1 -
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY pyproject.toml hatch_build.py README.md LICENSE /source/
COPY bpf /source/bpf
COPY control /source/control
COPY dataplane /source/dataplane
RUN python3 -m venv --without-pip /opt/dataplane \
    && pip --python /opt/dataplane/bin/python install --quiet --no-cache-dir --no-compile /source

FROM system AS trimmed
COPY --from=build /opt /opt
COPY deploy/image/bin /usr/local/bin
COPY deploy/image/trim /tmp/trim
RUN /tmp/trim

# One layer, so that what was trimmed is really gone.
FROM scratch
COPY --from=trimmed / /
ENV PATH=/opt/dataplane/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
LABEL org.opencontainers.image.title=dataplane-agent \
      org.opencontainers.image.description="The node network for Kubernetes in one agent"
ENTRYPOINT ["dataplane-agent"]
