//! Settings, and the environment variables that they share with `huggingface_hub`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io, thread};

use ureq::http::Uri;

use crate::HubError;

/// The settings of a hub: where it is, where its files are kept, and how to talk to it. It does not implement `Debug`,
/// since it holds the token.
#[derive(Clone)]
pub struct HubConfig {
    /// The folder that holds the `models--OWNER--NAME` folders.
    pub cache_dir: PathBuf,
    /// The hub's address, such as `https://huggingface.co`.
    pub endpoint: String,
    /// The access token for gated and private repositories.
    pub token: Option<String>,
    /// Whether to use only what is cached.
    pub offline: bool,
    /// Whether to go through the proxy that `https_proxy`, `http_proxy` or `all_proxy` names, unless `no_proxy` exempts
    /// the host.
    pub use_proxy: bool,
    /// Whether to report progress on standard error.
    pub show_progress: bool,
    /// How long the server may stay silent before the connection counts as dropped.
    pub read_timeout: Duration,
    /// The pause before the first retry. Each further one doubles it, up to 32 times as long.
    pub retry_delay: Duration,
    /// The function that waits between attempts. By default the thread sleeps.
    pub pause: Arc<dyn Fn(Duration) + Send + Sync>,
}

impl HubConfig {
    /// Makes settings that ignore the environment: online, with no token, proxy or progress reports.
    pub fn new(cache_dir: impl Into<PathBuf>, endpoint: impl Into<String>) -> HubConfig {
        HubConfig {
            cache_dir: cache_dir.into(),
            endpoint: endpoint.into(),
            token: None,
            offline: false,
            use_proxy: false,
            show_progress: false,
            read_timeout: Duration::from_secs(60),
            retry_delay: Duration::from_millis(250),
            pause: Arc::new(thread::sleep),
        }
    }

    /// The user's settings, with progress reports. An empty variable counts as unset.
    ///
    /// | setting | first of |
    /// |---|---|
    /// | home | `HF_HOME`, `$XDG_CACHE_HOME/huggingface`, `~/.cache/huggingface` |
    /// | cache | `HF_HUB_CACHE`, `HUGGINGFACE_HUB_CACHE`, `hub` in the home |
    /// | endpoint | `HF_ENDPOINT`, `https://huggingface.co` |
    /// | token | `HF_TOKEN`, `HUGGING_FACE_HUB_TOKEN`, the file `HF_TOKEN_PATH`, the file `token` in the home |
    /// | no token at all | `HF_HUB_DISABLE_IMPLICIT_TOKEN` |
    /// | offline | `HF_HUB_OFFLINE`, `TRANSFORMERS_OFFLINE` |
    /// | read timeout | `HF_HUB_DOWNLOAD_TIMEOUT`, in seconds |
    /// | no progress reports | `HF_HUB_DISABLE_PROGRESS_BARS` |
    pub fn from_env() -> Result<HubConfig, HubError> {
        Environment { lookup: &|name| env::var_os(name), user_home: dirs::home_dir() }.config()
    }

    /// The cache folder that [`Self::from_env`] would choose. Invalid values of the other variables do not affect it.
    pub fn cache_dir_from_env() -> Option<PathBuf> {
        Environment { lookup: &|name| env::var_os(name), user_home: dirs::home_dir() }.cache_dir()
    }
}

/// The variables and the home folder that settings are read from. Tests supply their own.
struct Environment<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
    user_home: Option<PathBuf>,
}

impl Environment<'_> {
    fn config(&self) -> Result<HubConfig, HubError> {
        let cache_dir = self.cache_dir().ok_or(HubError::NoHome)?;
        let endpoint = self.text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        if origin(&endpoint).is_none() {
            let expected = "an address that starts with https:// or http://";
            return Err(HubError::BadVariable { name: "HF_ENDPOINT", value: endpoint, expected });
        }

        let token_file = self.path("HF_TOKEN_PATH").or_else(|| self.in_home("token"));
        let offline = if self.text("HF_HUB_OFFLINE").is_some() { "HF_HUB_OFFLINE" } else { "TRANSFORMERS_OFFLINE" };
        let defaults = HubConfig::new(cache_dir, endpoint);
        Ok(HubConfig {
            token: if self.switch("HF_HUB_DISABLE_IMPLICIT_TOKEN")? { None } else { self.token(token_file)? },
            offline: self.switch(offline)?,
            use_proxy: true,
            show_progress: !self.switch("HF_HUB_DISABLE_PROGRESS_BARS")?,
            read_timeout: self.seconds("HF_HUB_DOWNLOAD_TIMEOUT")?.unwrap_or(defaults.read_timeout),
            ..defaults
        })
    }

    fn cache_dir(&self) -> Option<PathBuf> {
        self.path("HF_HUB_CACHE").or_else(|| self.path("HUGGINGFACE_HUB_CACHE")).or_else(|| self.in_home("hub"))
    }

    fn in_home(&self, name: &str) -> Option<PathBuf> {
        let home = self.path("HF_HOME").or_else(|| {
            let caches = self.path("XDG_CACHE_HOME").or_else(|| Some(self.user_home.as_ref()?.join(".cache")))?;
            Some(caches.join("huggingface"))
        });
        Some(home?.join(name))
    }

    fn text(&self, name: &str) -> Option<String> {
        Some((self.lookup)(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// Reads a path from a variable. A leading `~` is expanded, since no shell has done so when the variable comes from
    /// a unit file or a container.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let path = PathBuf::from((self.lookup)(name).filter(|value| !value.is_empty())?);
        match (path.strip_prefix("~"), &self.user_home) {
            (Ok(rest), Some(home)) => Some(home.join(rest)),
            _ => Some(path),
        }
    }

    fn switch(&self, name: &'static str) -> Result<bool, HubError> {
        let Some(value) = self.text(name) else { return Ok(false) };
        match value.to_ascii_lowercase().as_str() {
            "1" | "on" | "yes" | "true" => Ok(true),
            "0" | "off" | "no" | "false" => Ok(false),
            _ => Err(HubError::BadVariable { name, value, expected: "1 or 0" }),
        }
    }

    fn seconds(&self, name: &'static str) -> Result<Option<Duration>, HubError> {
        let Some(value) = self.text(name) else { return Ok(None) };
        match value.parse::<u32>() {
            Ok(seconds @ 1..) => Ok(Some(Duration::from_secs(seconds.into()))),
            _ => Err(HubError::BadVariable { name, value, expected: "a positive whole number of seconds" }),
        }
    }

    fn token(&self, file: Option<PathBuf>) -> Result<Option<String>, HubError> {
        let variable =
            ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().find_map(|name| Some((self.text(name)?, name)));
        let (token, place) = match (variable, file) {
            (Some((token, name)), _) => (token, name.to_owned()),
            (None, Some(file)) => (read_token(&file)?, file.display().to_string()),
            (None, None) => return Ok(None),
        };
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(HubError::MalformedToken { place });
        }
        Ok(Some(token).filter(|token| !token.is_empty()))
    }
}

/// Reads the token in `file`. It is empty if there is no such file, or if the file is another user's, as in a home that
/// several people share.
fn read_token(file: &Path) -> Result<String, HubError> {
    match fs::read(file) {
        Ok(bytes) => Ok(encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned()),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
            Ok(String::new())
        }
        Err(error) => Err(HubError::disk(file)(error)),
    }
}

/// The scheme, host and port of a valid HTTP address.
pub(crate) fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?;
    let default_port = match scheme {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    Some(format!("{scheme}://{}:{}", uri.host()?.to_ascii_lowercase(), uri.port_u16().unwrap_or(default_port)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(home: &Path, variables: &[(&str, &str)]) -> Result<HubConfig, HubError> {
        let lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
        Environment { lookup: &lookup, user_home: Some(home.to_owned()) }.config()
    }

    #[test]
    fn the_narrowest_variable_places_the_cache() {
        let home = tempfile::tempdir().unwrap();
        let variables = [("HF_ENDPOINT", ""), ("XDG_CACHE_HOME", "~/x"), ("HF_HOME", "~/h"), ("HF_HUB_CACHE", "~/c")];
        for (last, expected) in [".cache/huggingface/hub", "x/huggingface/hub", "h/hub", "c"].iter().enumerate() {
            assert_eq!(config(home.path(), &variables[..=last]).unwrap().cache_dir, home.path().join(expected));
        }
    }

    #[test]
    fn the_token_variable_wins_over_the_file() {
        let home = tempfile::tempdir().unwrap();
        let token = |variable| config(home.path(), &[("HF_HOME", "~"), ("HF_TOKEN", variable)]).unwrap().token;
        assert_eq!(token(""), None);
        fs::write(home.path().join("token"), "\u{feff}from_file\r\n").unwrap();
        assert_eq!(token("").unwrap(), "from_file");
        assert_eq!(token("from_variable").unwrap(), "from_variable");
    }

    #[test]
    fn no_token_is_used_once_implicit_tokens_are_disabled() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "saved").unwrap();
        for token in ["", "given"] {
            let variables = [("HF_HOME", "~"), ("HF_TOKEN", token), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")];
            assert_eq!(config(home.path(), &variables).unwrap().token, None);
        }
    }

    #[test]
    fn older_variables_count_unless_the_newer_are_set() {
        let home = tempfile::tempdir().unwrap();
        let variables = [
            ("HUGGING_FACE_HUB_TOKEN", "old"),
            ("TRANSFORMERS_OFFLINE", "1"),
            ("HF_TOKEN", "new"),
            ("HF_HUB_OFFLINE", "0"),
        ];
        for (count, token, offline) in [(2, "old", true), (4, "new", false)] {
            let read = config(home.path(), &variables[..count]).unwrap();
            assert_eq!((read.token.as_deref(), read.offline), (Some(token), offline));
        }
    }

    #[test]
    fn values_are_read_or_refused_by_name() {
        let home = tempfile::tempdir().unwrap();
        let read = config(home.path(), &[("HF_HUB_OFFLINE", "True"), ("HF_HUB_DOWNLOAD_TIMEOUT", "7")]).unwrap();
        assert_eq!((read.offline, read.read_timeout.as_secs()), (true, 7));
        for name in ["HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_TOKEN"] {
            let message = config(home.path(), &[(name, "two words")]).err().unwrap().to_string();
            assert!(message.contains(name), "{message}");
            assert_eq!(message.contains("two words"), name != "HF_TOKEN");
        }
    }
}
