# The image of the worker, the gateway and the janitor.
#
#   docker build -f deploy/Dockerfile -t sandpit .
#
# The context is a checkout, or an unpacked `make dist` archive, whose programs are used as they are.
ARG GO_IMAGE=golang:1.26
ARG BASE_IMAGE=debian:trixie-slim

FROM $GO_IMAGE AS programs
ARG VERSION=dev
WORKDIR /src
COPY . .
# The guest runs inside any image, so it may not link libc.
RUN mkdir /out && if [ -e go.mod ]; then \
      CGO_ENABLED=0 go build -trimpath -ldflags="-s -X main.version=$VERSION" -o /out/ ./cmd/sandpit ./cmd/sandpit-guest; \
    else cp sandpit sandpit-guest /out/; fi

FROM $BASE_IMAGE
# mmdebstrap builds the default sandbox images; wget is for health checks.
ARG PACKAGES="ca-certificates mmdebstrap wget"
RUN [ -z "$PACKAGES" ] || { apt-get update && apt-get install --yes --no-install-recommends $PACKAGES && rm -rf /var/lib/apt/lists/*; }
COPY --from=programs /out/ /usr/local/bin/
ENTRYPOINT ["sandpit"]
CMD ["worker"]
