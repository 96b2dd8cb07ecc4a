//! The dashboards' queries, on what Prometheus has recorded during the test.

use anyhow::{Result, ensure};

use super::{Cluster, node};
use crate::deploy::dashboards;

/// Asks over the whole test, since some tables are rightly empty while all is well.
pub fn return_data(cluster: &mut Cluster) -> Result<()> {
    let mut empty = Vec::new();
    for query in dashboards::queries()? {
        let expression = query.for_node(node::NAME);
        let series = cluster.monitoring.history(&expression)?;
        let mut samples = series.iter().filter_map(|series| series["values"].as_array()).flatten();
        // The quantile of an empty histogram is NaN, which draws nothing.
        if !samples.any(|sample| sample[1] != "NaN") {
            empty.push(format!("{}: {expression}", query.panel));
        }
    }
    ensure!(empty.is_empty(), "these return no data:\n{}", empty.join("\n"));
    Ok(())
}
