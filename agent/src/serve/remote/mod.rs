//! Answers `kubectl portleak`. Its questions and their answers are sealed with the read key.

mod relay;
mod replays;

use std::fs::OpenOptions;
use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hyper::StatusCode;
use portleak_contract::sealed::{Key, Printed, QUESTION, Question, seconds_now};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::replays::Replays;
use super::reading::{Runner, only_reads};

/// With those that wait. It leaves half of the port's connections to others.
const MAX_ACCEPTED: usize = 32;
const MAX_KEY_BYTES: u64 = 1 << 20;
pub struct Remote {
    node: String,
    /// Every agent of a cluster has the same one.
    port: u16,
    /// It is read for each question, so a new key needs no restart.
    key_file: PathBuf,
    runner: Runner,
    accepted: Arc<Semaphore>,
    /// So that a file that hangs takes one thread, and no more.
    key_reader: Arc<Semaphore>,
    replays: Mutex<Replays>,
}

/// A question that has opened with the key.
pub struct Accepted {
    key: Key,
    sealed: Vec<u8>,
    arguments: Vec<String>,
    /// The agent that it is for, if that is another one.
    other: Option<SocketAddr>,
    _seat: OwnedSemaphorePermit,
}

type Refusal = (StatusCode, &'static str);

/// A Secret's file is a symbolic link, so those are followed.
fn read_key(path: &Path) -> Option<Key> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut secret = Vec::new();
    file.metadata().ok().filter(|it| it.is_file())?;
    file.take(MAX_KEY_BYTES).read_to_end(&mut secret).ok()?;
    Key::new(&secret)
}

impl Remote {
    pub fn new(node: String, port: u16, key_file: PathBuf, state_dir: PathBuf) -> Self {
        Self {
            runner: Runner::new(node.clone(), state_dir),
            node,
            port,
            key_file,
            accepted: Arc::new(Semaphore::new(MAX_ACCEPTED)),
            key_reader: Arc::new(Semaphore::new(1)),
            replays: Mutex::default(),
        }
    }

    async fn key(&self) -> Option<Key> {
        let turn = self.key_reader.clone().acquire_owned().await.ok()?;
        let path = self.key_file.clone();
        let read = move || {
            let _turn = turn;
            read_key(&path)
        };
        tokio::task::spawn_blocking(read).await.ok()?
    }

    pub async fn accept(&self, encoded: &str) -> Result<Accepted, Refusal> {
        let key = self.key().await;
        let key =
            key.ok_or((StatusCode::FORBIDDEN, "the agent has no read key of 32 characters or more yet"))?;
        let sealed = BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default();
        match key.open(QUESTION, sealed.clone()) {
            Some(Question { node, address: None, .. }) if node != self.node => {
                Err((StatusCode::FORBIDDEN, "the question is for another node"))
            }
            Some(Question { node, arguments, asked, address }) if only_reads(&arguments) => {
                let mut replays = self.replays.lock().unwrap_or_else(PoisonError::into_inner);
                replays.admit(encoded, asked, seconds_now()).map_err(|why| (StatusCode::FORBIDDEN, why))?;
                let busy = (StatusCode::SERVICE_UNAVAILABLE, "too many questions wait; ask again");
                let seat = self.accepted.clone().try_acquire_owned().map_err(|_| busy)?;
                let other = address.filter(|_| node != self.node).map(|it| SocketAddr::new(it, self.port));
                Ok(Accepted { key, sealed, arguments, other, _seat: seat })
            }
            Some(_) => Err((StatusCode::FORBIDDEN, "the agent does not run that command for a reader")),
            None => Err((
                StatusCode::FORBIDDEN,
                "the agent has another read key; a new one takes up to two minutes to reach it",
            )),
        }
    }

    pub async fn answer(
        &self,
        Accepted { key, sealed, arguments, other, _seat }: Accepted,
    ) -> Result<Vec<u8>, Refusal> {
        if let Some(other) = other {
            // One that comes back here is refused as a replay, so none goes round in circles.
            let answer = relay::ask(other, &BASE64_URL_SAFE_NO_PAD.encode(&sealed)).await?;
            let is_an_agents = key.open::<Printed>(&sealed, answer.clone()).is_some();
            let stranger = (StatusCode::BAD_GATEWAY, "what has answered is no agent with the read key");
            return if is_an_agents { Ok(answer) } else { Err(stranger) };
        }
        let printed = self.runner.answer(&arguments).await;
        key.seal(&sealed, &printed).ok_or((StatusCode::INTERNAL_SERVER_ERROR, "the answer cannot be sealed"))
    }
}

#[cfg(test)]
mod tests {
    use portleak_contract::sealed::ROUTE;

    use super::*;

    const SECRET: &str = "0123456789abcdef0123456789abcdef";

    fn remote(secret: &str) -> (Remote, tempfile::NamedTempFile) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, secret).unwrap();
        (Remote::new("worker-3".into(), 0, file.path().into(), PathBuf::new()), file)
    }

    fn question(secret: &str, node: &str, command: &str, asked: u64) -> String {
        let arguments = command.split(' ').map(Into::into).collect();
        let question = Question { node: node.into(), arguments, asked, address: None };
        BASE64_URL_SAFE_NO_PAD.encode(Key::new(secret.as_bytes()).unwrap().seal(QUESTION, &question).unwrap())
    }

    fn runtime() -> tokio::runtime::Runtime {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
    }

    fn put(remote: &Remote, question: &str) -> Result<(), &'static str> {
        runtime().block_on(remote.accept(question)).map(drop).map_err(|(_, why)| why)
    }

    fn accepts(agents_secret: &str, secret: &str, node: &str, command: &str) -> Result<(), &'static str> {
        put(&remote(agents_secret).0, &question(secret, node, command, seconds_now()))
    }

    #[test]
    fn a_question_is_answered_once_and_only_while_it_is_fresh() {
        let (remote, _file) = remote(SECRET);
        let at = |asked| question(SECRET, "worker-3", "scan", asked);
        let recorded = at(seconds_now() - 200);
        assert_eq!(put(&remote, &recorded), Ok(()));
        assert!(put(&remote, &recorded).unwrap_err().contains("put before"));
        assert!(put(&remote, &format!("{recorded}=")).is_err());
        assert!(put(&remote, &at(seconds_now() - 400)).unwrap_err().contains("5 minutes"));
        assert!(put(&remote, &at(seconds_now() + 400)).unwrap_err().contains("5 minutes"));
        assert!(put(&remote, &at(0)).unwrap_err().contains("upgrade"));
    }

    #[test]
    fn a_question_is_passed_on_and_only_an_agents_answer_comes_back() {
        use std::io::Write;

        let key = Key::new(SECRET.as_bytes()).unwrap();
        let printed = Printed { status: 0, out: "No leaks".into(), err: String::new() };
        for (status, is_sealed) in [(200, true), (200, false), (403, false), (500, false)] {
            let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let (mut remote, _file) = remote(SECRET);
            remote.port = other.local_addr().unwrap().port();
            let question = Question {
                node: "worker-4".into(),
                arguments: vec!["scan".into()],
                asked: seconds_now(),
                address: Some([127, 0, 0, 1].into()),
            };
            let sealed = key.seal(QUESTION, &question).unwrap();
            let body = if is_sealed { key.seal(&sealed, &printed).unwrap() } else { b"private".to_vec() };
            let head = format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n", body.len());
            let reply = [head.as_bytes(), &body].concat();
            let server = std::thread::spawn(move || {
                let (mut asker, _) = other.accept().unwrap();
                assert_ne!(asker.read(&mut [0; 4096]).unwrap(), 0);
                asker.write_all(&reply).unwrap();
            });
            let encoded = BASE64_URL_SAFE_NO_PAD.encode(&sealed);
            let answer = runtime().block_on(async { remote.answer(remote.accept(&encoded).await?).await });
            server.join().unwrap();
            assert_eq!(answer.ok(), is_sealed.then_some(body), "{status}");
            assert!(put(&remote, &encoded).unwrap_err().contains("put before"));
        }
    }

    #[test]
    fn a_key_file_that_would_block_is_no_key() {
        let directory = tempfile::tempdir().unwrap();
        let pipe = directory.path().join("key");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RUSR).unwrap();
        let remote = Remote::new("worker-3".into(), 0, pipe, PathBuf::new());
        assert!(put(&remote, "").unwrap_err().contains("no read key"));
    }

    #[test]
    fn idle_connections_do_not_displace_a_question() {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        use tokio::net::TcpStream;

        let (remote, _file) = remote(SECRET);
        let remote = Arc::new(remote);
        // With no place free, the question waits and no command is run.
        remote.runner.places.forget_permits(usize::MAX);
        runtime().block_on(async {
            let listener = crate::serve::http::bind(([127, 0, 0, 1], 0).into()).unwrap();
            let address = listener.local_addr().unwrap();
            let (pages, _requests) = tokio::sync::mpsc::channel(1);
            tokio::spawn(crate::serve::http::serve(listener, pages, Some(remote.clone())));
            let mut asker = TcpStream::connect(address).await.unwrap();
            let question = question(SECRET, "worker-3", "scan", seconds_now());
            asker.write_all(format!("GET {ROUTE}{question} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
            while remote.accepted.available_permits() == MAX_ACCEPTED {
                tokio::task::yield_now().await;
            }
            let mut idle = Vec::new();
            for _ in 0..100 {
                idle.push(TcpStream::connect(address).await.unwrap());
            }
            assert_eq!(idle[30].read(&mut [0]).await.unwrap(), 0);
            assert_eq!(remote.accepted.available_permits(), MAX_ACCEPTED - 1);
        });
    }

    #[test]
    fn only_a_sealed_question_that_reads_is_accepted() {
        for command in ["scan --output=json", "history --at=03:12 -- 80", "reclaim --all"] {
            assert_eq!(accepts(&format!("{SECRET}\n"), SECRET, "worker-3", command), Ok(()));
        }
        for command in [
            "run",
            "reclaim 80 --yes",
            "scan --config=/etc/shadow",
            "ports -owide",
            "ports --details",
            "why --in=1 80",
        ] {
            assert!(
                accepts(SECRET, SECRET, "worker-3", command).unwrap_err().contains("does not run"),
                "{command}"
            );
        }
        assert!(accepts(SECRET, SECRET, "worker-4", "scan").unwrap_err().contains("another node"));
        assert!(
            accepts(SECRET, &SECRET.repeat(2), "worker-3", "scan").unwrap_err().contains("another read key")
        );
        assert!(accepts("short", SECRET, "worker-3", "scan").unwrap_err().contains("no read key"));
    }
}
