#!/usr/bin/env bash
# build-image.sh DIRECTORY [MIRROR]: builds the guest in DIRECTORY, as root. It leaves root.img (Debian 13
# with systemd, Docker, containerd, Podman and CNI) and one vmlinuz-SUITE for each Debian release.
set -euo pipefail
cd "$1"
mirror=("${@:2}")
scratch=$(mktemp -d "$PWD/scratch.XXXXXX")
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"
root=$scratch/root

engines=docker.io,docker-cli,containerd,runc,podman,crun,netavark,containernetworking-plugins
rootless=passt,uidmap,slirp4netns,rootlesskit
system=systemd,systemd-sysv,dbus,dbus-user-session,libpam-systemd,udev,kmod,procps,libcap2-bin,ca-certificates
tools=python3,python3-jsonschema,busybox-static,jq,curl,socat,openssl,strace
network=iproute2,iptables,nftables,conntrack,net-tools,psmisc,lsof
peers=libbpf-tools,bpftool,prometheus-node-exporter
mmdebstrap --quiet --variant=apt --include="$system,$tools,$network,$engines,$rootless,$peers" \
  --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt=force-unsafe-io trixie "$root" "${mirror[@]}"

for suite in bullseye bookworm trixie forky; do
  kernel=$scratch/$suite
  # Testing's index expires within a week, so a cached copy may be past its date. Its signature is still checked.
  mmdebstrap --quiet --variant=extract --aptopt='Acquire::Check-Valid-Until "false"' \
    --include=linux-image-cloud-amd64 "$suite" "$kernel" "${mirror[@]}"
  modules=$(find "$kernel" -type d -path '*lib/modules/*-cloud-amd64' -prune -print -quit)
  install -m 644 "$(find "$kernel" -type f -name 'vmlinuz*' -print -quit)" "vmlinuz-$suite"
  mkdir -p "$root/usr/lib/modules"
  cp -a "$modules" "$root/usr/lib/modules/"
  chroot "$root" depmod "${modules##*/}"
done

# The guest runs job.sh from its second disk, talking on its second serial port, and then powers off.
cat > "$root/usr/local/sbin/run-job" << 'JOB'
#!/bin/bash
modprobe -a virtio_pci virtio_blk
until [ -b /dev/vda ]; do sleep .1; done
mkdir -p /job && mount /dev/vda /job && cd /job
exec <> /dev/ttyS1 >&0 2>&0
stty -echo -onlcr
bash ./job.sh
printf '\njob exit %s\n' $?
stty sane # waits until the line above has left the port
echo o > /proc/sysrq-trigger
sleep 60
JOB
# Process 1 of a guest without systemd. It stays, to reap orphans.
cat > "$root/usr/local/sbin/bare-init" << 'INIT'
#!/bin/bash
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mountpoint -q /dev || mount -t devtmpfs dev /dev
ln -s /proc/self/fd /dev/fd
mkdir -p /dev/pts && mount -t devpts devpts /dev/pts
mount -t tmpfs run /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo guest > /proc/sys/kernel/hostname
ip link set lo up
/usr/local/sbin/run-job &
wait
INIT
chmod +x "$root"/usr/local/sbin/{run-job,bare-init}
cat > "$root/etc/systemd/system/job.service" << 'UNIT'
[Unit]
After=basic.target
[Service]
Environment=HOME=/root
TasksMax=infinity
ExecStart=/usr/local/sbin/run-job
[Install]
WantedBy=multi-user.target
UNIT
chroot "$root" systemctl --quiet enable job.service
# Tests start the engines that they want. Everything else only slows the boot down.
find "$root/etc/systemd/system" -type l \
  \( -name 'docker.*' -o -name 'containerd.*' -o -name 'podman*' -o -name 'netavark*' -o -name 'prometheus*' \
  -o -name '*.timer' -o -name 'e2scrub*' \) -delete
chroot "$root" systemctl --quiet mask getty.target systemd-random-seed.service ldconfig.service \
  systemd-hwdb-update.service systemd-journal-catalog-update.service systemd-udev-trigger.service \
  serial-getty@ttyS0.service
chroot "$root" useradd --create-home user
echo guest > "$root/etc/hostname"
printf '127.0.0.1 localhost guest\n::1 localhost\n' > "$root/etc/hosts"
: > "$root/etc/resolv.conf"

# A container image without a registry: `docker import /opt/busybox.tar busybox`.
mkdir -p "$scratch"/image/{bin,www,tmp}
cp "$root/usr/bin/busybox" "$scratch/image/bin/"
chroot "$scratch/image" /bin/busybox --install -s /bin
tar -C "$scratch/image" -cf "$root/opt/busybox.tar" .

mke2fs -q -t ext4 -d "$root" "$scratch/root.img" 6G > /dev/null
chmod 644 "$scratch/root.img"
mv "$scratch/root.img" root.img
