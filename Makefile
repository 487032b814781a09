# The simulator runs ten times faster with its own crate optimised, and the rest need not be rebuilt.
OPTIMISED := --config profile.dev.package.gpupact.opt-level=2
SCRIPTS := .ci/run $(wildcard scripts/*)

.PHONY: help demo test lint generate check-generated simulate chaos mutants fuzz tools rust

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

demo: rust ## Play the story on three real control planes; KEEP=1 leaves them running
	@scripts/tools etcd kube-apiserver kubectl
	cargo build --locked
	@cargo run --locked --quiet --bin demo -- $(if $(KEEP),--keep)

test: rust tools ## Run every test
	cargo test --locked

lint: rust ## Check formatting, clippy and shellcheck
	@command -v shellcheck >/dev/null || { echo "shellcheck is missing: install it with your package manager" >&2; exit 1; }
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- --deny warnings
	shellcheck $(SCRIPTS)

generate: rust ## Write crds/ from the types
	cargo run --locked --quiet --example crds -- crds

check-generated: rust ## Fail if crds/ is out of date
	@rm -rf target/crds && mkdir -p target/crds
	cargo run --locked --quiet --example crds -- target/crds
	@diff -ru crds target/crds || { echo "crds/ is out of date: run make generate" >&2; exit 1; }

simulate: rust ## Run the simulator on SEEDS seeds (100000), or replay SEED with its trace
	SEEDS=$(or $(SEEDS),100000) cargo test --locked $(OPTIMISED) --test protocol -- --nocapture the_cap_holds_under_random_faults

chaos: rust tools ## Run the chaos test for MINUTES (30)
	CHAOS_SECONDS=$$((60 * $(or $(MINUTES),30))) cargo test --locked --test fleet -- --nocapture chaos::

mutants: rust ## Check that the simulator catches each safeguard's removal
	scripts/mutants

fuzz: rust ## Fuzz each decoder for MINUTES (10)
	scripts/fuzz $(or $(MINUTES),10)

tools: ## Find or install etcd and the Kubernetes binaries
	@scripts/tools

rust:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust 1.95 or later from https://rustup.rs" >&2; exit 1; }
	@command -v cc >/dev/null || { echo "cc is missing: install a C compiler, such as Debian's build-essential" >&2; exit 1; }
