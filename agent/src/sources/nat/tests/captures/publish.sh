#!/bin/bash
# Publishes ports in every dialect, inside a test guest. PORTMAP names a portmap plugin of 1.6 or
# later, which has the nftables backend.
set -euo pipefail
sleeper=(busybox sleep 1d)

mkdir -p /etc/docker
echo '{"ipv6": true, "fixed-cidr-v6": "fd00:d::/64", "experimental": true, "ip6tables": true}' > /etc/docker/daemon.json
systemctl start docker
docker import /opt/busybox.tar busybox
docker run -d --name web -p 8001:80 -p 127.0.0.1:8002:53/udp -p 8003:90/sctp "${sleeper[@]}"

podman import -q /opt/busybox.tar busybox
podman network create --disable-dns --subnet 10.91.0.0/24 --subnet fd00:91::/64 native
podman network create --disable-dns --subnet 10.92.0.0/24 --subnet fd00:92::/64 compat
NETAVARK_FW=nftables podman run -d --name native --network native \
  -p 8101:80 -p 127.0.0.1:8102-8103:90-91/udp "${sleeper[@]}"
NETAVARK_FW=iptables podman run -d --name compat --network compat \
  -p 8201:80 -p 127.0.0.1:8202-8204:90-92/udp "${sleeper[@]}"

# portmap PLUGIN ID BACKEND SUBNET PORT
portmap() {
  CNI_COMMAND=ADD CNI_CONTAINERID=$2 CNI_NETNS=/run/netns/pod CNI_IFNAME=eth0 CNI_PATH=/usr/lib/cni "$1" << JSON
{"cniVersion": "1.0.0", "name": "pods", "type": "portmap", "backend": "$3",
 "prevResult": {"cniVersion": "1.0.0", "interfaces": [{"name": "eth0", "sandbox": "/run/netns/pod"}],
  "ips": [{"interface": 0, "address": "10.$4.0.2/24"}, {"interface": 0, "address": "fd00:$4::2/64"}]},
 "runtimeConfig": {"portMappings": [
  {"hostPort": ${5}1, "containerPort": 80, "protocol": "tcp"},
  {"hostPort": ${5}2, "containerPort": 81, "protocol": "tcp", "hostIP": "127.0.0.1"},
  {"hostPort": ${5}3, "containerPort": 53, "protocol": "udp", "hostIP": "0.0.0.0"}]}}
JSON
}
ip netns add pod
portmap /usr/lib/cni/portmap "default-$(printf 'a%.0s' {1..64})" iptables 93 830
portmap "$PORTMAP" "$(printf 'b%.0s' {1..64})" nftables 94 840

# CRI-O and Docker's nftables backend are not packaged, so their rules follow their sources.
pod='-m comment --comment "k8s_shop_prod_0f9e-77_0 hostport 8501"'
iptables-restore --noflush << RULES
*nat
-N KUBE-HOSTPORTS
-N KUBE-HP-ZC4Y5OQAFNCY55P3
-A PREROUTING -m comment --comment "kube hostport portals" -m addrtype --dst-type LOCAL -j KUBE-HOSTPORTS
-I KUBE-HOSTPORTS $pod -m tcp -p tcp --dport 8501 -j KUBE-HP-ZC4Y5OQAFNCY55P3
-A KUBE-HP-ZC4Y5OQAFNCY55P3 $pod -m tcp -p tcp -j DNAT --to-destination=10.95.0.2:80
-N KUBE-SERVICES
-N KUBE-SEP-QX2KGH6VJ3WBZ5RM
-I PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -p tcp --dport 30208 -j KUBE-SEP-QX2KGH6VJ3WBZ5RM
-A KUBE-SEP-QX2KGH6VJ3WBZ5RM -p tcp -j DNAT --to-destination 10.22.0.200:80
-A PREROUTING -p tcp --dport 8999 -j DNAT --to-destination 10.88.0.200:80
COMMIT
RULES

for family in 'ip ipv4_addr 10.96.0.2 127.0.0.1' 'ip6 ipv6_addr fd00:96::2 ::1'; do
  read -r ip address target host <<< "$family"
  nft -f - << RULES
table $ip crio-hostports {
  map hostports {
    type inet_proto . inet_service : $address . inet_service
    elements = { tcp . 8601 comment "3EJSHJJJR45Z7AKN" : $target . 80 }
  }
  map hostipports {
    type $address . inet_proto . inet_service : $address . inet_service
    elements = { $host . udp . 8602 comment "3EJSHJJJR45Z7AKN" : $target . 53 }
  }
  chain hostports {
    dnat $ip addr . port to $ip daddr . meta l4proto . th dport map @hostipports
    dnat $ip addr . port to meta l4proto . th dport map @hostports
  }
  chain prerouting { type nat hook prerouting priority dstnat; fib daddr type local goto hostports; }
}
RULES
done

nft -f - << 'RULES'
table ip docker-bridges {
  chain nat-prerouting-and-output {
    iifname != docker0 tcp dport 8701 counter dnat to 10.97.0.2:80 comment DNAT
    iifname != docker0 ip daddr 127.0.0.1 udp dport 8702 counter dnat to 10.97.0.2:53 comment DNAT
  }
  chain nat-OUTPUT {
    type nat hook output priority -100
    ip daddr != 127.0.0.1/8 fib daddr type local counter jump nat-prerouting-and-output
  }
  chain nat-PREROUTING {
    type nat hook prerouting priority dstnat
    fib daddr type local counter jump nat-prerouting-and-output
  }
}
table ip6 docker-bridges {
  chain nat-prerouting-and-output {
    iifname != docker0 ip6 saddr != fe80::/10 tcp dport 8701 counter dnat to [fd00:97::2]:80 comment DNAT
    # No engine writes these: one that is out of reach, and one that cannot be understood.
    tcp dport 8703 numgen random mod 2 0 dnat to [fd00:97::2]:80
    tcp dport { 8704, 8710-8720 } return
    tcp dport 8715 dnat to [fd00:97::2]:80
  }
  chain nat-PREROUTING {
    type nat hook prerouting priority dstnat
    fib daddr type local counter jump nat-prerouting-and-output
  }
}
RULES
