//! GPU utilisation and memory from a DCGM exporter, which covers a whole node.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;
use warmroute_config::{ClientTls, Dcgm};

use crate::error::{Fault, ScrapeError};
use crate::http::{Access, Http};
use crate::prometheus::{Metrics, Sample};
use crate::reading::{MAX_NAMES, mean, share};
use crate::report::Report;

/// The exporter itself collects only every 30 s by default.
const PERIOD: Duration = Duration::from_secs(5);
/// Old exporters print "no value" as a number near 2^63, or near 2^31 for a 32-bit field.
const BLANK: f64 = 2e9;

/// One GPU, or one MIG slice of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Gpu {
    /// Its index on the node.
    pub gpu: String,
    /// The slice's id.
    pub mig_instance: Option<String>,
    /// Its utilisation, 0 to 1.
    pub utilization: Option<f64>,
    /// Memory in use or reserved.
    pub memory_used_mib: Option<f64>,
    /// Memory free.
    pub memory_free_mib: Option<f64>,
}

impl Gpu {
    /// The mean utilisation of `gpus` and the share of their memory in use.
    pub fn summarize(gpus: &[Self]) -> (Option<f64>, Option<f64>) {
        let memory = gpus.iter().filter_map(|gpu| gpu.memory_used_mib.zip(gpu.memory_free_mib));
        let (used, free) = memory.fold((0.0, 0.0), |sum, gpu| (sum.0 + gpu.0, sum.1 + gpu.1));
        (mean(gpus.iter().filter_map(|gpu| gpu.utilization)), share(used / (used + free)))
    }
}

pub(crate) fn parse(metrics: &Metrics, selector: &BTreeMap<String, Vec<String>>) -> Vec<Gpu> {
    type Setter = fn(&mut Gpu, f64);
    const FIELDS: [(&str, Setter); 6] = [
        ("DCGM_FI_DEV_SM_CLOCK", |_, _| {}),
        ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", |gpu, value| gpu.utilization = share(value)),
        ("DCGM_FI_DEV_GPU_UTIL", |gpu, percent| {
            // On a MIG slice it reads 0 whatever the load.
            if gpu.mig_instance.is_none() {
                gpu.utilization = share(percent / 100.0);
            }
        }),
        ("DCGM_FI_DEV_FB_FREE", |gpu, mib| gpu.memory_free_mib = Some(mib)),
        ("DCGM_FI_DEV_FB_USED", |gpu, mib| gpu.memory_used_mib = Some(mib)),
        ("DCGM_FI_DEV_FB_RESERVED", |gpu, mib| {
            gpu.memory_used_mib = gpu.memory_used_mib.map(|used| used + mib);
        }),
    ];
    let mut gpus = BTreeMap::new();
    for (name, set) in FIELDS {
        for sample in metrics.samples(name).filter(|s| is_selected(s, selector)).take(MAX_NAMES) {
            let label = |name| sample.label(name).filter(|v| !v.is_empty()).map(String::from);
            let (index, slice) = (label("gpu").unwrap_or_default(), label("GPU_I_ID"));
            let blank =
                || Gpu { gpu: index.clone(), mig_instance: slice.clone(), ..Gpu::default() };
            let gpu =
                gpus.entry((index.clone(), slice.clone(), label("UUID"))).or_insert_with(blank);
            if sample.quantity() < BLANK {
                set(gpu, sample.value);
            }
        }
    }
    gpus.into_values().collect()
}

fn is_selected(sample: &Sample, selector: &BTreeMap<String, Vec<String>>) -> bool {
    selector.iter().all(|(name, values)| {
        let found = match name.as_str() {
            // The exporter renamed this label.
            "hostname" | "Hostname" => {
                sample.label("hostname").or_else(|| sample.label("Hostname"))
            }
            name => sample.label(name),
        };
        found.is_some_and(|found| values.iter().any(|value| *value == found))
    })
}

/// Polls one exporter for one replica. It never gets the replica's token.
pub(crate) struct DcgmSource {
    config: Dcgm,
    timeout: Duration,
    http: Option<Http>,
    last: Option<(Instant, Result<Vec<Gpu>, ScrapeError>)>,
}

impl DcgmSource {
    pub(crate) fn new(config: Dcgm, timeout: Duration) -> Self {
        Self { config, timeout, http: None, last: None }
    }

    pub(crate) async fn refresh(&mut self) {
        if self.last.as_ref().is_none_or(|(at, _)| at.elapsed() >= PERIOD) {
            let gpus = self.fetch().await;
            self.last = Some((Instant::now(), gpus));
        }
    }

    async fn fetch(&mut self) -> Result<Vec<Gpu>, ScrapeError> {
        let url = &self.config.url;
        let http = match &self.http {
            Some(http) => http,
            None => {
                let tls = url.starts_with("https:").then(ClientTls::default);
                let client = Access { tls, ..Access::default() }.client()?;
                self.http.insert(Http::new(&client, "", self.timeout))
            }
        };
        let reply = http.briefly().get_url(url).await?.success()?;
        let gpus = parse(&reply.prometheus()?, &self.config.labels);
        if gpus.is_empty() {
            return Err(ScrapeError::new(Fault::Malformed, "no GPU has the ref's `dcgm` labels"));
        }
        Ok(gpus)
    }

    /// A broken exporter costs the GPU figures, never the observation.
    pub(crate) fn apply(&self, report: &mut Report) {
        match &self.last {
            Some((_, Ok(gpus))) => {
                let (utilization, memory) = Gpu::summarize(gpus);
                let observation = &mut report.observation;
                observation.gpu_utilization = utilization.or(observation.gpu_utilization);
                observation.memory_pressure = memory.or(observation.memory_pressure);
            }
            Some((_, Err(error))) => {
                report.hints.push(format!("no GPU figures from DCGM: {error}"))
            }
            None => {}
        }
    }
}
