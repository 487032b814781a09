# One static binary, and nothing else. It has two routes in:
#
#   from source:        docker buildx build --platform linux/amd64,linux/arm64 --tag IMAGE --push .
#   from a local build: make image, which pulls nothing
ARG BINARY=source

FROM docker.io/library/rust:1.95-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /src
COPY . .
RUN cargo build --locked --release --bin gpupact

FROM scratch AS source
COPY --from=build /src/target/release/gpupact /gpupact

FROM scratch AS local
COPY target/image/gpupact /gpupact

FROM ${BINARY}
USER 65532:65532
EXPOSE 7946 8080 9443
ENTRYPOINT ["/gpupact"]
CMD ["run"]
