//! Downloads a model and prints its folder: `cargo run --release -p dsc-hub --example fetch -- OWNER/NAME [REVISION]`.

use std::path::PathBuf;
use std::process::ExitCode;

use dsc_hub::{Hub, HubConfig, HubError, RepoId};

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let Some(id) = arguments.next().as_deref().and_then(RepoId::parse) else {
        eprintln!("usage: fetch OWNER/NAME [REVISION]");
        return ExitCode::from(2);
    };
    match fetch(id, arguments.next().as_deref().unwrap_or("main")) {
        Ok(folder) => {
            println!("{}", folder.display());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn fetch(id: RepoId, revision: &str) -> Result<PathBuf, HubError> {
    let repo = Hub::new(HubConfig::from_env()?).repo(id, revision);
    repo.fetch_text_files()?;
    let weights = repo.missing_weights()?;
    eprintln!("{} of {} bytes of weights to download", weights.bytes(), weights.total_bytes());
    weights.run()
}
