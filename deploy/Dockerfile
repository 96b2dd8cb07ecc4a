# The same image as `cargo xtask image`, for those who have Docker. From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t localhost/portleak:0.1.0 .
#
# Alpine's Rust links against musl statically, so the image needs no other file.
FROM docker.io/library/rust:1.95-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package portleak

# No CA certificates: HTTPS webhooks use the host's, through /proc/1/root.
FROM scratch
COPY --from=build /source/target/release/portleak /usr/local/bin/portleak
COPY LICENSE-APACHE LICENSE-MIT agent-ebpf/LICENSE-GPL /usr/share/licenses/portleak/
LABEL org.opencontainers.image.title=portleak
ENV PATH=/usr/local/bin
ENTRYPOINT ["portleak"]
CMD ["run"]
