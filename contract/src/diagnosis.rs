//! What `doctor` prints.

use schemars::JsonSchema;
use serde::Serialize;

/// `portleak doctor -o json`
#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    pub schema: u32,
    pub node: String,
    pub checks: Vec<Check>,
    #[serde(skip)]
    pub has_no_agent: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    /// It fails because the kernel allows no more, and so pages nobody.
    pub unsupported: bool,
    pub detail: String,
    pub fix: Option<String>,
}
