apiVersion: v2
name: portleak
description: Finds host ports that are still held after their container has died
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.17.0-0"
keywords: [ebpf, hostport, monitoring, prometheus]
