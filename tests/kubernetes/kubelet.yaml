apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
resolvConf: ""
# Only the test's own API server can reach this guest.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# Nothing could pull an image again.
imageGCHighThresholdPercent: 100
# The rest spares an emulated CPU.
evictionHard: {memory.available: 1Mi}
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
runtimeRequestTimeout: 10m
