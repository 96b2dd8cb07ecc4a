//! The webhook behind Alertmanager, which stands for whoever is on call.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Receiver {
    pub port: u16,
    alerts: Arc<Mutex<Vec<Value>>>,
}

impl Receiver {
    /// Also writes each alert to `log`.
    pub fn start(log: &Path) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let receiver = Self { port: listener.local_addr()?.port(), alerts: Arc::default() };
        let (alerts, mut log) = (Arc::clone(&receiver.alerts), File::create(log)?);
        thread::spawn(move || {
            // Alertmanager repeats a call that fails.
            for alert in listener.incoming().filter_map(|call| take_call(call.ok()?).ok()).flatten() {
                let _ = writeln!(log, "{alert}");
                alerts.lock().unwrap_or_else(PoisonError::into_inner).push(alert);
            }
        });
        Ok(receiver)
    }

    /// Every notification so far, firing or resolved, in order.
    pub fn all(&self) -> Vec<Value> {
        self.alerts.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The latest notification of this alert for this port, if it has this status.
    pub fn latest(&self, alert: &str, port: u16, status: &str) -> Result<Value> {
        let port = port.to_string();
        let about = |found: &Value| found["labels"]["alertname"] == alert && found["labels"]["port"] == *port;
        let latest = self.all().into_iter().rfind(about);
        latest
            .filter(|found| found["status"] == status)
            .with_context(|| format!("{alert} for {port} is not {status}"))
    }
}

fn take_call(mut stream: TcpStream) -> Result<Vec<Value>> {
    let mut request = BufReader::new(&stream);
    let mut length = 0;
    for header in request.by_ref().lines() {
        match header?.to_ascii_lowercase().as_str() {
            "" => break,
            header => length = header.strip_prefix("content-length: ").map_or(Ok(length), str::parse)?,
        }
    }
    let call: Value = serde_json::from_reader(request.take(length))?;
    stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")?;
    call["alerts"].as_array().cloned().context("a call without alerts")
}
