//! Chooses the proxy for an address, by the variables that curl and Python read.
//!
//! ureq's own reading is not used, because it prefers `all_proxy`, ignores the scheme, and goes direct when it cannot
//! parse a value.

use std::net::IpAddr;

use ureq::Proxy;
use ureq::http::Uri;

use crate::HubError;

/// The proxy for `target`, or `None` for a direct connection. `lookup` reads a variable.
pub(crate) fn choose(target: &Uri, lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>, HubError> {
    let variable = |name: String| {
        [name.clone(), name.to_ascii_uppercase()].into_iter().find_map(|name| {
            let value = lookup(&name)?.trim().to_owned();
            (!value.is_empty()).then_some((name, value))
        })
    };
    let scheme = target.scheme_str().unwrap_or_default();
    let Some((name, address)) = variable(format!("{scheme}_proxy")).or_else(|| variable("all_proxy".into())) else {
        return Ok(None);
    };
    let host = target.host().unwrap_or_default().to_ascii_lowercase();
    let port = target.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    let exemptions = variable("no_proxy".into()).map(|(_, list)| list.to_ascii_lowercase()).unwrap_or_default();
    if exemptions
        .split([',', ' ', '\t'])
        .any(|entry| covers(entry.strip_suffix(&format!(":{port}")).unwrap_or(entry), &host))
    {
        return Ok(None);
    }
    Proxy::new(&address).map(Some).map_err(|_| HubError::BadProxy { name })
}

/// Whether an entry of `no_proxy` covers `host`. It is `*`, a domain with its subdomains, an address or a CIDR block.
fn covers(entry: &str, host: &str) -> bool {
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    if entry == "*" {
        return true;
    }
    let Some(host) = address(host) else {
        let domain = entry.trim_start_matches("*.").trim_matches('.');
        let subdomain = host.trim_end_matches('.').strip_suffix(domain);
        return !domain.is_empty() && subdomain.is_some_and(|it| it.is_empty() || it.ends_with('.'));
    };
    let (network, prefix) = entry.split_once('/').map_or((entry, None), |(network, bits)| (network, Some(bits)));
    let (shared_bits, width) = match (address(network), host) {
        (Some(IpAddr::V4(network)), IpAddr::V4(host)) => ((network.to_bits() ^ host.to_bits()).leading_zeros(), 32),
        (Some(IpAddr::V6(network)), IpAddr::V6(host)) => ((network.to_bits() ^ host.to_bits()).leading_zeros(), 128),
        _ => return false,
    };
    prefix.map_or(Ok(width), str::parse).is_ok_and(|bits: u32| shared_bits >= bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_host(url: &str, variables: &[(&str, &str)]) -> Result<Option<String>, HubError> {
        let lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        Ok(choose(&url.parse().unwrap(), lookup)?.map(|proxy| proxy.host().to_owned()))
    }

    #[test]
    fn the_variable_of_the_scheme_wins_and_lower_case_before_upper() {
        let variables = [
            ("http_proxy", "http://other"),
            ("ALL_PROXY", "socks5h://a"),
            ("all_proxy", "socks5://b"),
            ("HTTPS_PROXY", "c:3128"),
            ("https_proxy", "http://user:word@d"),
        ];
        for (last, expected) in [None, Some("a"), Some("b"), Some("c"), Some("d")].into_iter().enumerate() {
            assert_eq!(proxy_host("https://hub.test", &variables[..=last]).unwrap().as_deref(), expected);
        }
        assert_eq!(proxy_host("http://hub.test", &variables).unwrap().unwrap(), "other");
        assert_eq!(proxy_host("http://hub.test", &variables[3..]).unwrap(), None);
    }

    #[test]
    fn no_proxy_covers_domains_addresses_and_blocks() {
        for (list, host, is_direct) in [
            ("localhost, 127.0.0.1", "127.0.0.1", true),
            ("Corp.test", "hf.corp.TEST", true),
            (".corp.test", "corp.test", true),
            ("*.corp.test", "hf.corp.test", true),
            ("corp.test,", "notcorp.test", false),
            ("corp.test:443", "corp.test", true),
            ("corp.test:443", "corp.test:8443", false),
            ("*", "hub.test", true),
            ("10.0.0.0/8", "10.2.3.4", true),
            ("10.0.0.0/8", "11.2.3.4", false),
            ("0.1", "127.0.0.1", false),
            ("::1", "[::1]", true),
        ] {
            let proxy = proxy_host(&format!("https://{host}"), &[("all_proxy", "p"), ("NO_PROXY", list)]).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{host} with {list}");
        }
    }

    #[test]
    fn an_unusable_proxy_is_named_without_its_password() {
        let error = proxy_host("https://hub.test", &[("ALL_PROXY", "ftp://user:secret@p")]).unwrap_err().to_string();
        assert!(error.contains("ALL_PROXY") && !error.contains("secret"), "{error}");
    }
}
