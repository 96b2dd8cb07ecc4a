#!/usr/bin/env bash
# fetch-docker.sh DIRECTORY SUITE [MIRROR]: leaves that Debian release's Docker in DIRECTORY/overlay.
set -euo pipefail
cd "$1"
scratch=$(mktemp -d "$PWD/scratch.XXXXXX")
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"

packages=docker.io,containerd,runc
[ "$2" = bullseye ] || packages+=,docker-cli
mmdebstrap --quiet --variant=extract --aptopt='Acquire::Check-Valid-Until "false"' \
  --include="$packages" "$2" "$scratch/root" "${@:3}"

# /usr/local comes first on every PATH, and the image's units name the two daemons by their full paths.
for program in docker docker-proxy runc containerd-shim-runc-v2 ctr; do
  install -Dt overlay/usr/local/bin "$(find "$scratch/root/usr" -type f -name "$program" -executable -print -quit)"
done
install -Dt overlay/usr/sbin "$(find "$scratch/root/usr" -type f -name dockerd -executable -print -quit)"
install -Dt overlay/usr/bin "$scratch/root/usr/bin/containerd"
# Docker 20.10 links this, for a storage driver that later releases dropped.
find "$scratch/root" -type f -name 'libdevmapper.so*' -exec install -Dt overlay/usr/lib {} +
