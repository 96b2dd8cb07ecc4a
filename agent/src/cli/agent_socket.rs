//! The commands' end of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::model::Problem;
use crate::serve::control::{self, Envelope, Greeting, PROTOCOL, Request};

const TIME_TO_GREET: Duration = Duration::from_secs(10);

pub enum Failure {
    NoAgent,
    NotRoot,
    /// An agent is there, but of no use. The text says why.
    Unusable(String),
}

impl Failure {
    pub fn explain(self, state_dir: &Path) -> Problem {
        let state_dir = state_dir.display();
        match self {
            Self::NoAgent => Problem::new(
                format!("no agent is running with the state directory {state_dir}"),
                "start one with `portleak run`",
            ),
            Self::NotRoot => Problem::new(format!("only root may ask the agent in {state_dir}"), "use sudo"),
            Self::Unusable(why) => Problem::new(
                format!("the agent in {state_dir} cannot be asked: {why}"),
                "see its log, or restart it",
            ),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::NotADirectory => Self::NoAgent,
            ErrorKind::PermissionDenied => Self::NotRoot,
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::Unusable("it does not answer".to_owned()),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Self::Unusable("it has stopped".to_owned())
            }
            _ => Self::Unusable(error.to_string()),
        }
    }
}

/// Whether an agent holds the directory. Trying the lock could keep one from starting, so the kernel's list is read.
pub fn is_locked(state_dir: &Path) -> bool {
    let Ok(directory) = std::fs::metadata(state_dir) else { return false };
    let (device, inode) = (directory.dev(), directory.ino());
    let file = format!(" {:02x}:{:02x}:{inode} ", rustix::fs::major(device), rustix::fs::minor(device));
    let locks = std::fs::read_to_string("/proc/locks").unwrap_or_default();
    locks.lines().any(|lock| lock.contains(" FLOCK ") && lock.contains(&file))
}

pub struct Reply(BufReader<UnixStream>);

/// `patience` is for each line after the greeting.
pub fn send(state_dir: &Path, request: &Request, patience: Option<Duration>) -> Result<Reply, Failure> {
    let mut stream = UnixStream::connect(control::socket_path(state_dir))?;
    // `reclaim` does what the answer says, so it must not come from just anyone.
    let peer = rustix::net::sockopt::socket_peercred(&stream).map_err(io::Error::from)?.uid;
    if !peer.is_root() && peer != rustix::process::geteuid() {
        return Err(Failure::Unusable(format!("it runs as user {}, and not as root", peer.as_raw())));
    }
    stream.set_read_timeout(Some(TIME_TO_GREET))?;
    let line = serde_json::to_string(&Envelope { version: PROTOCOL.to_owned(), request })
        .map_err(io::Error::from)?;
    stream.write_all((line + "\n").as_bytes())?;
    let mut reply = Reply(BufReader::with_capacity(64 << 10, stream));
    if let Greeting::Refused(why) = reply.next()? {
        return Err(Failure::Unusable(why));
    }
    reply.0.get_ref().set_read_timeout(patience)?;
    Ok(reply)
}

impl Reply {
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        if !line.ends_with('\n') {
            return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
        }
        serde_json::from_str(&line)
            .map_err(|_| Failure::Unusable("it is another build of portleak".to_owned()))
    }
}
