//! Runs a command for someone who may only read, so that the agent itself keeps nothing for it.

use std::path::PathBuf;
use std::process::Stdio;

use portleak_contract::sealed::Printed;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::Semaphore;

const MAX_AT_ONCE: usize = 2;
const MAX_OUTPUT_BYTES: u64 = 16 << 20;
const COMMANDS: [&str; 8] = ["scan", "why", "wait", "exposed", "ports", "history", "reclaim", "doctor"];
/// None of these acts, names a file, or shows a command line.
const FLAGS: [&str; 17] = [
    "--output=json",
    "--output=text",
    "--timeout=0",
    "--except=",
    "--all",
    "--if-leaked",
    "--strict",
    "--from=",
    "--allow=",
    "--owner=",
    "--since=",
    "--at=",
    "--protocol=",
    "--state=",
    "--container=",
    "--namespace=",
    "--",
];

pub struct Runner {
    node: String,
    /// It leads a command to this agent.
    state_dir: PathBuf,
    pub(super) places: Semaphore,
}

pub fn only_reads(arguments: &[String]) -> bool {
    let is_allowed = |word: &String| {
        !word.starts_with('-')
            || FLAGS
                .iter()
                .any(|flag| if flag.ends_with('=') { word.starts_with(flag) } else { word == flag })
    };
    arguments.first().is_some_and(|command| COMMANDS.contains(&command.as_str()))
        && arguments.iter().all(is_allowed)
        && (arguments[0] != "wait" || arguments.get(1).is_some_and(|flag| flag == "--timeout=0"))
}

impl Runner {
    pub fn new(node: String, state_dir: PathBuf) -> Self {
        Self { node, state_dir, places: Semaphore::new(MAX_AT_ONCE) }
    }

    /// `arguments` have passed [`only_reads`].
    pub async fn answer(&self, arguments: &[String]) -> Printed {
        let _place = self.places.acquire().await;
        let failure = |error| Printed { status: 2, out: String::new(), err: format!("error: {error}") };
        self.run(arguments).await.unwrap_or_else(failure)
    }

    async fn run(&self, arguments: &[String]) -> std::io::Result<Printed> {
        let mut child = (tokio::process::Command::new("/proc/self/exe").args(arguments))
            .env("PORTLEAK_STATE_DIR", &self.state_dir)
            .env("PORTLEAK_NODE_NAME", &self.node)
            .env("PORTLEAK_RECLAIM", "disabled")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (out, err) = tokio::try_join!(read(child.stdout.take()), read(child.stderr.take()))?;
        Ok(Printed { status: child.wait().await?.code().unwrap_or(2), out, err })
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<String> {
    let mut text = String::new();
    if let Some(pipe) = pipe
        && pipe.take(MAX_OUTPUT_BYTES).read_to_string(&mut text).await? as u64 == MAX_OUTPUT_BYTES
    {
        return Err(std::io::Error::other("the answer is over 16 MiB; ask for fewer ports"));
    }
    Ok(text)
}
