//! What is needed of a pod: an agent's, or the one that is asked about.

use serde::Deserialize;

#[derive(Deserialize)]
pub struct List<T> {
    pub items: Vec<T>,
}

#[derive(Deserialize)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    #[serde(default)]
    pub namespace: String,
    /// A DaemonSet's name, and a hyphen.
    #[serde(default)]
    pub generate_name: String,
    pub deletion_timestamp: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub node_name: Option<String>,
    containers: Vec<Container>,
    #[serde(default)]
    init_containers: Vec<Container>,
    #[serde(default)]
    volumes: Vec<Volume>,
}

#[derive(Deserialize)]
pub struct Status {
    #[serde(default)]
    pub phase: String,
    #[serde(rename = "hostIP")]
    pub host_ip: Option<std::net::IpAddr>,
}

#[derive(Deserialize)]
struct Container {
    #[serde(default)]
    ports: Vec<Port>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    name: Option<String>,
    container_port: u16,
    host_port: Option<u16>,
    #[serde(rename = "hostIP")]
    host_ip: Option<std::net::IpAddr>,
    protocol: Option<String>,
}

#[derive(Deserialize)]
struct Volume {
    name: String,
    secret: Option<Secret>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Secret {
    secret_name: String,
}

impl Pod {
    fn ports(&self) -> impl Iterator<Item = &Port> {
        self.spec.containers.iter().chain(&self.spec.init_containers).flat_map(|container| &container.ports)
    }

    /// As portleak's commands take them.
    pub fn host_ports(&self) -> Vec<String> {
        let spell = |port: &Port| {
            let protocol =
                Some(port.protocol.as_deref().unwrap_or("TCP").to_lowercase()).filter(|it| it != "sctp")?;
            let number = port.host_port?;
            let endpoint = port
                .host_ip
                .map_or(number.to_string(), |address| std::net::SocketAddr::new(address, number).to_string());
            Some(format!("{endpoint}/{protocol}"))
        };
        self.ports().filter_map(spell).collect()
    }

    pub fn metrics_port(&self) -> Option<u16> {
        self.ports().find(|port| port.name.as_deref() == Some("metrics")).map(|port| port.container_port)
    }

    pub fn read_key_secret(&self) -> Option<&str> {
        Some(&self.spec.volumes.iter().find(|volume| volume.name == "read-key")?.secret.as_ref()?.secret_name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_ports_are_spelled_as_the_commands_take_them() {
        let ports = r#"[{"containerPort": 1}, {"containerPort": 1, "hostPort": 80}, {"containerPort": 1, "hostPort": 9, "protocol": "SCTP"},
                        {"containerPort": 1, "hostPort": 53, "protocol": "UDP", "hostIP": "::1"}]"#;
        let json = format!(
            r#"{{"metadata": {{"name": "web"}}, "spec": {{"containers": [{{"ports": {ports}}}]}}, "status": {{}}}}"#
        );
        assert_eq!(serde_json::from_str::<Pod>(&json).unwrap().host_ports(), ["80/tcp", "[::1]:53/udp"]);
    }
}
