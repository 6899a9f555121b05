//! Admits a call from a peer (`admit`), then delivers it to the agent (`deliver`). This file has the state of both.

mod access;
mod admit;
mod app;
pub mod bearer;
mod concurrency;
mod conditions;
mod deliver;
mod endpoint_cache;
mod endpoints;
mod events;
mod health;
mod loops;
mod mcp;
mod outside;
mod ownership;
pub mod rate_limit;
mod rpc;
mod skills;
mod stdio;
pub mod tokens;
mod upload;
mod users;
mod workflows;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::access::{allows_sender, check_sender};
pub use self::admit::Admitted;
use self::admit::HeldOffer;
use self::app::AppClient;
pub use self::app::check_app;
pub use self::concurrency::ConcurrencyLimiter;
use self::health::AgentHealth;
use self::loops::Loops;
use self::mcp::RuleAudit;
use self::rate_limit::RateLimits;
pub use self::skills::survey;
use self::skills::{AgentSkills, CallerState};
pub use self::stdio::AgentCommand;
use self::stdio::StdioBridge;
use self::tokens::TokenVerifier;
use self::workflows::WorkflowSkills;
pub use self::workflows::{WorkflowRunner, runs_workflow};
use crate::config::{Config, SharedConfig};
use crate::context::{Chains, InstanceId, IssuedIds};
use crate::error::{Code, Result};
use crate::identity::Identity;
use crate::store::Store;
use crate::telemetry::Gauges;
use crate::transport::BodyBuffer;
use crate::transport::greeting::Greeting;

pub struct Inbound {
    pub chains: Chains,
    pub issued: Arc<IssuedIds>,
    pub loops: Loops,
    pub workflows: WorkflowSkills,
    pub rule_audit: RuleAudit,
    pub skills: Arc<AgentSkills>,
    pub tokens: TokenVerifier,
    identity: Arc<Identity>,
    callers: Arc<CallerState>,
    app: ArcSwapOption<AppClient>,
    /// Outside `app`, since its sessions outlive a reload.
    stdio: Option<Arc<StdioBridge>>,
    limiter: ConcurrencyLimiter,
    rate_limits: RateLimits,
    mcp_rules: ArcSwapOption<mcp::McpRules>,
    buffer: BodyBuffer,
    /// Where the agent calls this sidecar.
    local_listener: SocketAddr,
    health: AgentHealth,
    /// Whether the agent has answered with an A2A card, whatever `app.speaks` says.
    serves_card: AtomicBool,
    /// When an agent with `speaks: http` was last found to have none.
    had_no_card: Mutex<Option<Instant>>,
}

impl Inbound {
    pub fn new(
        config: &Config,
        identity: Arc<Identity>,
        instance: InstanceId,
        store: Option<Store>,
        buffer: BodyBuffer,
        local_listener: SocketAddr,
        command: AgentCommand,
    ) -> Self {
        let inbound = Self {
            chains: Chains::default(),
            issued: Arc::default(),
            loops: Loops::default(),
            workflows: WorkflowSkills::default(),
            rule_audit: RuleAudit::default(),
            skills: Arc::default(),
            identity,
            callers: CallerState::new(store).into(),
            tokens: TokenVerifier::default(),
            app: ArcSwapOption::empty(),
            stdio: config
                .is_stdio()
                .then(|| StdioBridge::new(command, &config.limits, buffer.clone()).into()),
            limiter: ConcurrencyLimiter::new(0),
            rate_limits: RateLimits::default(),
            mcp_rules: ArcSwapOption::empty(),
            buffer,
            local_listener,
            health: AgentHealth::new(config, instance),
            serves_card: false.into(),
            had_no_card: Mutex::default(),
        };
        inbound.configure(config);
        inbound
    }

    pub fn configure(&self, config: &Config) {
        self.limiter.configure(config.inbound.concurrency);
        if self.app.load().as_ref().map(|app| &app.config) != config.app.as_ref() {
            self.app.store(
                config
                    .app
                    .as_ref()
                    .map(|app| Arc::new(AppClient::new(app, (&config.limits).into(), self.stdio.clone()))),
            );
            self.health.agent_changed();
        }
        self.health.configure(config);
        self.tokens.configure(
            config.inbound.jwt.iter().chain(config.gateway.iter().flat_map(|gateway| &gateway.jwt)),
        );
        self.mcp_rules.store(mcp::McpRules::of(config));
        self.rule_audit.configure(config, self.app.load_full(), &self.buffer, self.greetings());
    }

    fn app(&self, config: &Config) -> Result<Arc<AppClient>> {
        let absent = || format!("{} only makes calls: its sidecar has no `app`", config.agent);
        self.app.load_full().ok_or_else(|| Code::AppUnreachable.because(absent()).key("app.url"))
    }

    pub fn set_seal_key(&self, key: &str) {
        self.health.set_seal_key(key);
    }

    pub fn greetings(&self) -> watch::Receiver<Greeting> {
        self.health.greetings()
    }

    /// Whether the agent is healthy and this sidecar takes calls.
    pub fn is_up(&self) -> bool {
        self.health.is_up()
    }

    /// For how long `is_up` has had its value.
    pub fn health_age(&self) -> Duration {
        self.health.age()
    }

    /// Starts the health checks, which go on for as long as the sidecar runs.
    pub fn watch_health(self: Arc<Self>) {
        self.health.reset_age();
        tokio::spawn(async move { self.health.keep_checking(&self.app).await });
    }

    /// Starts the task that loads the agent's skills when they are needed.
    pub fn watch_skills(self: Arc<Self>, config: SharedConfig) {
        tokio::spawn(async move { self.skills.keep_current(&self, config).await });
    }

    /// Checks now, and says why a call would not reach the agent.
    pub async fn check_health(&self, config: &Config) -> Result<()> {
        self.check_not_draining(config)?;
        self.check_ready()?;
        health::check(&*self.app(config)?).await.map(drop)
    }

    /// Fails while the probes of the agent's pod say that it is not ready.
    pub fn check_ready(&self) -> Result<()> {
        self.health.check_ready()
    }

    /// Refuses calls while there is a `cause`, and tells all peers.
    pub fn set_not_ready(&self, cause: Option<String>) {
        self.health.set_not_ready(cause);
    }

    /// Whether the agent's port accepts connections.
    pub fn listening(&self) -> watch::Receiver<bool> {
        self.health.listening()
    }

    pub fn is_draining(&self) -> bool {
        self.health.is_draining()
    }

    /// Refuses new calls from now on, and tells all peers.
    pub fn drain(&self) {
        self.health.drain();
        self.callers.end_sessions();
    }

    /// Ends the processes of an MCP server on stdio, and waits until they are gone.
    pub async fn stop_stdio(&self) {
        if let Some(stdio) = &self.stdio {
            stdio.stop().await;
        }
    }

    /// How many calls wait for the concurrency limit.
    pub fn queue_depth(&self) -> usize {
        self.limiter.queue_depth()
    }

    pub fn report(&self, gauges: &mut Gauges) {
        let limit = self.limiter.limit().map_or(f64::INFINITY, |limit| limit as f64);
        gauges.one("concurrency_limit", "The `inbound.concurrency` in force", limit);
        gauges.counters(
            "loops",
            "Calls whose chain came back to this agent",
            [(Vec::new(), self.loops.total())],
        );
        gauges.one(
            "queue_depth",
            "Calls that wait for the agent's concurrency limit",
            self.limiter.queue_depth() as f64,
        );
        if let Some(stdio) = &self.stdio {
            gauges.one("stdio_processes", "Processes of the MCP server on stdio", stdio.processes() as f64);
        }
        // A sidecar that only calls has no agent that could be down.
        if self.app.load().is_some() {
            let help = "1 while the agent is healthy and the sidecar takes calls";
            gauges.one("agent_up", help, self.is_up().into());
        }
    }
}
