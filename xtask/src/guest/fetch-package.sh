#!/usr/bin/env bash
# fetch-package.sh DIRECTORY PACKAGE [MIRROR]: leaves that package's programs, from the image's Debian release
# and with all that they need, in DIRECTORY/files.tar.
set -euo pipefail
cd "$1"
scratch=$(mktemp -d "$PWD/scratch.XXXXXX")
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"

mmdebstrap --quiet --variant=extract --include="$2" trixie "$scratch/root" "${@:3}"
# Of /etc, only what these firewalls cannot start without.
mapfile -t settings < <(cd "$scratch/root" && find etc -path etc/ufw -o -path etc/default/ufw -o -path etc/fail2ban)
tar -C "$scratch/root" --exclude=usr/share/{doc,man,locale} -cf files.tar usr "${settings[@]}"
chmod 644 files.tar
