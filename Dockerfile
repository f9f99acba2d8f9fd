# Untested: no image has been built from this file yet.
FROM rust:1.95-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source/crates/flashover --root /usr/local

# The runtime image has NVRTC, cuBLAS and NCCL. `acceleration: none` also needs the headers of the `devel` one.
FROM nvidia/cuda:13.0.1-runtime-ubuntu24.04
COPY --from=build /usr/local/bin/flashover /usr/local/bin/
WORKDIR /job
ENTRYPOINT ["flashover"]
