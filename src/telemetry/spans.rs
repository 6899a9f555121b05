//! Exports spans over OTLP from a thread of their own. A call only puts its span in a bounded queue.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use http::{HeaderValue, Uri};
use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId, TraceState};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Side;
use crate::config::{Config, OtlpProtocol, Share};
use crate::envelope::{Agent, Trace};

const QUEUE: usize = 8192;
const BATCH: usize = 1024;
/// How long a span waits for others to share its request. Short enough for the queue at full load.
const LINGER: Duration = Duration::from_millis(100);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) enum Kind {
    Call(Side),
    /// The time that a durable message waited.
    Wait,
    /// The start of a workflow's run.
    Start,
}

pub(super) struct Span {
    pub kind: Kind,
    pub trace: Trace,
    pub parent: Option<[u8; 8]>,
    pub end: SystemTime,
    pub duration: Duration,
    pub peer: HeaderValue,
    pub action: String,
    pub message_id: String,
    pub session_id: Option<String>,
    pub status: Option<u16>,
    pub failure: Option<&'static str>,
    pub tries: u32,
}

pub struct Spans {
    queue: mpsc::Sender<Span>,
    sample: f64,
    dropped: Counter,
    stop: CancellationToken,
    stopped: CancellationToken,
}

impl Spans {
    /// Starts the exporter, if the config or the environment names a collector.
    pub(super) fn start(config: &Config, dropped: Counter) -> Result<Option<Self>> {
        let Some((url, protocol)) = collector(config)? else { return Ok(None) };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let exporter = {
            let _inside = runtime.enter();
            exporter(&url, protocol, &config.agent)
        };
        let (queue, spans) = mpsc::channel(QUEUE);
        let (stop, stopped) = (CancellationToken::new(), CancellationToken::new());
        let (exporter, sample) = match exporter.and_then(|exporter| Ok((exporter, sample(config)?))) {
            Ok(ready) => ready,
            Err(error) => {
                runtime.shutdown_background();
                return Err(
                    error.context("cannot export traces; see `telemetry.otlp` and the OTEL_* variables")
                );
            }
        };
        let (job, done) =
            (export(exporter, spans, stop.clone(), dropped.clone()), stopped.clone().drop_guard());
        std::thread::Builder::new().name("spans".into()).spawn(move || {
            runtime.block_on(job);
            drop(done);
        })?;
        Ok(Some(Self { queue, sample, dropped, stop, stopped }))
    }

    /// Samples a new trace. If the trace is sampled, moves it to a new span and gives that span's parent.
    pub(super) fn enter(&self, trace: &mut Trace) -> Option<Option<[u8; 8]>> {
        if trace.is_new && !rand::random_bool(self.sample) {
            trace.unsample();
        }
        let parent = trace.is_sampled().then(|| (!trace.is_new).then_some(trace.span_id))?;
        *trace = trace.child();
        Some(parent)
    }

    pub(super) fn push(&self, span: Span) {
        if self.queue.try_send(span).is_err() {
            self.dropped.inc();
        }
    }

    /// Sends what is still queued, if the collector takes it soon.
    pub async fn flush(&self) {
        self.stop.cancel();
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, self.stopped.cancelled()).await;
    }
}

async fn export(
    exporter: SpanExporter,
    mut queue: mpsc::Receiver<Span>,
    stop: CancellationToken,
    dropped: Counter,
) {
    let scope =
        InstrumentationScope::builder(env!("CARGO_PKG_NAME")).with_version(env!("CARGO_PKG_VERSION")).build();
    let mut failing = false;
    loop {
        let first = tokio::select! { biased; span = queue.recv() => span, () = stop.cancelled() => None };
        let Some(first) = first else { return };
        if queue.len() < BATCH {
            stop.run_until_cancelled(tokio::time::sleep(LINGER)).await;
        }
        let spans = std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok())).take(BATCH);
        let batch: Vec<_> = spans.map(|span| span.into_data(&scope)).collect();
        let count = batch.len() as u64;
        let outcome = exporter.export(batch).await;
        if let Err(error) = &outcome {
            dropped.inc_by(count);
            if !failing {
                tracing::warn!(cause = %error, "spans are dropped until the collector answers");
            }
        }
        failing = outcome.is_err();
    }
}

impl Span {
    fn into_data(self, scope: &InstrumentationScope) -> SpanData {
        let session_id = self.session_id.unwrap_or_else(|| self.message_id.clone());
        let mut attributes = vec![
            KeyValue::new("a2a.peer", self.peer.to_str().unwrap_or_default().to_owned()),
            KeyValue::new("a2a.action", self.action.clone()),
            KeyValue::new("a2a.message_id", self.message_id),
            KeyValue::new("a2a.session_id", session_id),
        ];
        attributes
            .extend(self.status.map(|status| KeyValue::new("http.response.status_code", i64::from(status))));
        attributes.extend(self.failure.map(|code| KeyValue::new("error.type", code)));
        attributes.extend(
            (self.tries > 1).then(|| KeyValue::new("http.request.resend_count", i64::from(self.tries - 1))),
        );
        let (trace_id, span_id) =
            (TraceId::from_bytes(self.trace.trace_id), SpanId::from_bytes(self.trace.span_id));
        let (verb, span_kind) = match self.kind {
            Kind::Call(Side::Outbound) => ("send", SpanKind::Client),
            Kind::Call(Side::Inbound) => ("receive", SpanKind::Server),
            Kind::Wait => ("wait", SpanKind::Internal),
            Kind::Start => ("start", SpanKind::Internal),
        };
        SpanData {
            span_context: SpanContext::new(trace_id, span_id, TraceFlags::SAMPLED, false, TraceState::NONE),
            parent_span_id: self.parent.map_or(SpanId::INVALID, SpanId::from_bytes),
            parent_span_is_remote: self.parent.is_some(),
            span_kind,
            name: format!("{verb} {}", self.action).into(),
            start_time: self.end.checked_sub(self.duration).unwrap_or(self.end),
            end_time: self.end,
            attributes,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: self.failure.map_or(Status::Unset, Status::error),
            instrumentation_scope: scope.clone(),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(format!("OTEL_{name}")).ok().filter(|value| !value.is_empty())
}

/// The URL to export to, and how. The config wins over the environment.
fn collector(config: &Config) -> Result<Option<(String, OtlpProtocol)>> {
    let is = |name, word: &str| variable(name).is_some_and(|value| value.eq_ignore_ascii_case(word));
    let (url, is_complete) = match (&config.telemetry.otlp, variable("EXPORTER_OTLP_TRACES_ENDPOINT")) {
        (Some(url), _) => (url.clone(), url.ends_with("/v1/traces")),
        _ if is("SDK_DISABLED", "true") || is("TRACES_EXPORTER", "none") => return Ok(None),
        (None, Some(url)) => (url, true),
        (None, None) => match variable("EXPORTER_OTLP_ENDPOINT") {
            Some(url) => (url, false),
            None => return Ok(None),
        },
    };
    let parsed = url.parse::<Uri>().ok().filter(|url| url.scheme().is_some());
    let parsed =
        parsed.context("the endpoint in OTEL_EXPORTER_OTLP_* must be a URL such as http://127.0.0.1:4317")?;
    let named = variable("EXPORTER_OTLP_TRACES_PROTOCOL").or_else(|| variable("EXPORTER_OTLP_PROTOCOL"));
    let protocol =
        match (config.telemetry.otlp_protocol, named.map(|name| name.to_ascii_lowercase()).as_deref()) {
            (Some(protocol), _) => protocol,
            (None, Some("grpc")) => OtlpProtocol::Grpc,
            // A collector that takes JSON takes protobuf at the same URL.
            (None, Some("http/protobuf" | "http/json")) => OtlpProtocol::Http,
            (None, Some(other)) => {
                bail!("OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}; use grpc or http/protobuf")
            }
            (None, None) if parsed.port_u16() == Some(4318) || parsed.path() != "/" => OtlpProtocol::Http,
            (None, None) => OtlpProtocol::Grpc,
        };
    let needs_path = protocol == OtlpProtocol::Http && !is_complete;
    Ok(Some((if needs_path { format!("{}/v1/traces", url.trim_end_matches('/')) } else { url }, protocol)))
}

fn sample(config: &Config) -> Result<f64> {
    let sampler = variable("TRACES_SAMPLER").unwrap_or_default();
    Ok(match (config.telemetry.sample, variable("TRACES_SAMPLER_ARG")) {
        (Some(Share(share)), _) => share,
        _ if sampler.ends_with("always_off") => 0.0,
        (None, Some(ratio)) if sampler.ends_with("traceidratio") => {
            ratio.parse::<Share>().map_err(anyhow::Error::msg)?.0
        }
        _ => 1.0,
    })
}

fn exporter(url: &str, protocol: OtlpProtocol, agent: &Agent) -> Result<SpanExporter> {
    let (builder, is_tls) = (SpanExporter::builder(), url.starts_with("https:"));
    let mut exporter = match protocol {
        OtlpProtocol::Grpc => {
            let grpc = builder.with_tonic().with_protocol(Protocol::Grpc).with_endpoint(url);
            if is_tls { grpc.with_tls_config(ClientTlsConfig::new().with_native_roots()) } else { grpc }
                .build()?
        }
        OtlpProtocol::Http => {
            let mut http = builder.with_http().with_protocol(Protocol::HttpBinary).with_endpoint(url);
            if is_tls {
                let tls = hyper_rustls::HttpsConnectorBuilder::new()
                    .with_provider_and_native_roots(rustls::crypto::aws_lc_rs::default_provider())?
                    .https_only()
                    .enable_http1();
                http = http.with_http_client(HyperClient::new(tls.build(), EXPORT_TIMEOUT, None));
            }
            http.build()?
        }
    };
    let mut resource = Resource::builder().with_attribute(KeyValue::new("a2a.agent", agent.to_string()));
    if variable("SERVICE_NAME").is_none()
        && variable("RESOURCE_ATTRIBUTES").is_none_or(|all| !all.contains("service.name="))
    {
        let version = KeyValue::new("service.version", agent.version().unwrap_or_default().to_owned());
        resource = resource.with_service_name(agent.name().to_owned()).with_attribute(version);
    }
    exporter.set_resource(&resource.build());
    Ok(exporter)
}
