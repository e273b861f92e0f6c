//! Tests the manual's links, and the paths that `ARCHITECTURE.md` and the guide to adding a model name.

use std::path::Path;

use super::page::{Page, repository};

/// The anchors that GitHub gives the headings of a page.
fn anchors(page: &Page) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    page.prose().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn each_link_leads_to_a_file_and_to_a_heading_in_it() {
    let mut broken = Vec::new();
    for page in Page::all() {
        let prose = page.prose();
        let links = prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let own = Path::new(&page.name);
            let file = if file.is_empty() { own.into() } else { own.with_file_name(file) };
            let file = file.to_str().unwrap();
            let has_heading = || anchor.is_empty() || anchors(&Page::read(file)).iter().any(|it| it == anchor);
            if !(repository(file).exists() && has_heading()) {
                broken.push(format!("{}: {link}", page.name));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_to_each_page() {
    let readme = Page::read("README.md").text;
    for Page { name, .. } in Page::all() {
        assert!(name == "README.md" || readme.contains(&format!("]({name})")), "{name}");
    }
}

#[test]
fn each_path_that_a_page_for_developers_names_exists() {
    for page in ["ARCHITECTURE.md", "docs/adding-a-model.md"].map(Page::read) {
        let prose = page.prose();
        // A name with a placeholder or a wildcard is a pattern, and one with a space is a command.
        let is_path = |code: &&str| code.contains('/') && !code.contains(['*', ' ']) && !code.contains("NAME");
        let paths = Vec::from_iter(prose.split('`').skip(1).step_by(2).filter(is_path));
        let absent = Vec::from_iter(paths.iter().filter(|path| !repository(path).exists()));
        assert!(!paths.is_empty() && absent.is_empty(), "{}: {absent:?}", page.name);
    }
}
