//! The command line.

use std::num::NonZero;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// Asks portleak's agents about host ports: on every node, on some, or on a pod's.
#[derive(Parser)]
#[command(
    name = "kubectl-portleak",
    bin_name = "kubectl portleak",
    version,
    max_term_width = 100,
    after_help = "\
Exit status: 0 fine, 1 a leak, a surprise or a refusal, 2 error, 3 none, but a node is blind.

Examples:
  kubectl portleak scan
  kubectl portleak why pod/web-0 -n shop
  kubectl portleak reclaim 80 --node worker-3 --yes"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub struct Options {
    /// Only this node; may be repeated
    #[arg(long, global = true, value_delimiter = ',', conflicts_with = "selector")]
    pub node: Vec<String>,
    /// Only the nodes with these labels
    #[arg(short = 'l', long, global = true, value_name = "LABELS")]
    pub selector: Option<String>,
    /// The namespace of pod/NAME; for ports, only its pods
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The output's format
    #[arg(short, long, global = true, value_enum, default_value = "text")]
    pub output: Format,
    /// Where the chart is installed
    #[arg(long, global = true, value_name = "NAME", default_value = "portleak")]
    pub agent_namespace: String,
    /// How many nodes are asked at once
    #[arg(long, global = true, value_name = "N", default_value = "16", hide_short_help = true)]
    pub parallel: NonZero<u8>,
    /// For each call of kubectl; 0 for no limit. A node that takes longer is blind
    #[arg(long, global = true, value_name = "TIME", default_value = "30s", hide_short_help = true)]
    #[arg(value_parser = time_limit)]
    pub request_timeout: Duration,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    pub context: Option<String>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    pub kubeconfig: Option<String>,
    /// As for kubectl
    #[arg(long = "as", global = true, value_name = "USER", hide_short_help = true)]
    pub user: Option<String>,
}

/// As for kubectl, a bare number is seconds.
fn time_limit(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the leaks, and the published ports that traffic does not reach
    Scan {
        /// Only this pod's node
        #[arg(value_name = "pod/NAME")]
        pod: Option<String>,
    },
    /// Tell who has a port, or a pod's ports, and what clients get
    Why {
        #[arg(value_name = "PORTS|pod/NAME", required = true)]
        subject: Vec<String>,
        /// Ask for this client, and not for one outside and one on the node
        #[arg(long, value_name = "ADDRESS|host|NAME")]
        from: Option<String>,
        /// Also exit 1 for a port that is broken, or that clients do not reach
        #[arg(long)]
        strict: bool,
    },
    /// List every port that clients outside reach, and those that get past a node's firewall
    Exposed {
        /// Only what this client reaches
        #[arg(long, value_name = "ADDRESS")]
        from: Option<String>,
        /// The ports that are meant to be open: 22,443 or 53/udp. Any other is a surprise
        #[arg(long, value_name = "PORTS")]
        allow: Vec<String>,
    },
    /// List everything that takes a port
    Ports {
        #[arg(value_name = "PORTS|pod/NAME")]
        subject: Vec<String>,
        /// Only healthy, releasing, unknown or leaked ones
        #[arg(long)]
        state: Option<String>,
    },
    /// Show who had a port and when. Times are in UTC
    History {
        #[arg(value_name = "PORTS|NAME|pod/NAME")]
        subject: Vec<String>,
        /// All since then: 03:12, 2026-03-01T03:12:00+01:00, or 2h for two hours ago
        #[arg(long, value_name = "TIME", conflicts_with = "at")]
        since: Option<String>,
        /// Only what was so, or happened, at that time
        #[arg(long, value_name = "TIME")]
        at: Option<String>,
    },
    /// Print the plan that frees leaked ports, and with --yes carry it out
    Reclaim {
        #[arg(value_name = "PORTS|pod/NAME", required_unless_present = "all", conflicts_with = "all")]
        subject: Vec<String>,
        /// Take every leak; it is no failure if there is none
        #[arg(long)]
        all: bool,
        /// It is no failure if a port is not leaked
        #[arg(long)]
        if_leaked: bool,
        /// Carry the plan out. This takes pods/exec, and the chart's reclaim.enabled
        #[arg(long)]
        yes: bool,
    },
}
