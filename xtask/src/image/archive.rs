//! An OCI image layout in a tar file. The same files always give the same bytes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::shell::{self, Run};

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

pub struct Archive {
    name: String,
    layout: TempDir,
    manifests: Vec<Value>,
    /// What Docker's classic image store reads in place of the index. It knows one platform only.
    docker_manifest: Option<Value>,
}

impl Archive {
    pub fn new(name: &str) -> Result<Self> {
        let tagged = name.rsplit_once(':').is_some_and(|(_, tag)| !tag.is_empty() && !tag.contains('/'));
        anyhow::ensure!(tagged, "the image name {name} has no tag; write it like {}", super::NAME);
        let layout = tempfile::tempdir()?;
        fs::create_dir_all(layout.path().join("blobs/sha256"))?;
        Ok(Self { name: name.to_owned(), layout, manifests: Vec::new(), docker_manifest: None })
    }

    /// Adds the image for one architecture, whose only layer holds the files under `root`.
    pub fn add(&mut self, architecture: &str, root: &Path) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let tar = scratch.path().join("layer.tar");
        pack(root, &tar)?;
        let unpacked = digest(&fs::read(&tar)?);
        shell::command("gzip").arg("--no-name").arg(&tar).read()?;
        let layer = self.store(LAYER, &fs::read(tar.with_extension("tar.gz"))?)?;

        let config = json!({
            "architecture": architecture,
            "os": "linux",
            "config": {
                "Env": ["PATH=/usr/local/bin"],
                "Entrypoint": ["portleak"],
                "Cmd": ["run"],
                "Labels": {"org.opencontainers.image.title": "portleak"},
            },
            "rootfs": {"type": "layers", "diff_ids": [unpacked]},
        });
        let config = self.store(CONFIG, config.to_string().as_bytes())?;
        let for_docker =
            json!([{"Config": path(&config), "RepoTags": [self.name], "Layers": [path(&layer)]}]);
        self.docker_manifest.get_or_insert(for_docker);

        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]});
        let mut descriptor = self.store(MANIFEST, manifest.to_string().as_bytes())?;
        descriptor["platform"] = json!({"architecture": architecture, "os": "linux"});
        self.manifests.push(descriptor);
        Ok(())
    }

    /// Writes the archive, and returns the digest that a registry will give the image.
    pub fn write(self, output: &Path) -> Result<String> {
        let index =
            |manifests: &[Value]| json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests});
        let platforms = index(&self.manifests).to_string();
        let mut image = self.store(INDEX, platforms.as_bytes())?;
        image["annotations"] =
            json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": self.name});
        for (file, content) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", index(&[image])),
            ("manifest.json", self.docker_manifest.context("an image needs an architecture")?),
        ] {
            fs::write(self.layout.path().join(file), content.to_string())?;
        }
        pack(self.layout.path(), output)?;
        Ok(digest(platforms.as_bytes()))
    }

    /// Stores a blob and returns its descriptor.
    fn store(&self, media_type: &str, content: &[u8]) -> Result<Value> {
        let descriptor = json!({"mediaType": media_type, "digest": digest(content), "size": content.len()});
        fs::write(self.layout.path().join(path(&descriptor)), content)?;
        Ok(descriptor)
    }
}

fn digest(content: &[u8]) -> String {
    Sha256::digest(content).iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

fn path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// Packs a directory's contents with no trace of who packed them, or when.
fn pack(directory: &Path, tar: &Path) -> Result<()> {
    let mut entries =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    entries.sort();
    shell::command("tar")
        .current_dir(directory)
        .args(["--format=ustar", "--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner"])
        .args(["--mode=u+w,go-w,a+rX", "-cf"])
        .arg(tar)
        .args(entries)
        .read()
        .map(drop)
}
