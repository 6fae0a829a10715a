//! Makes complete Verifpal models from each protocol in `NAME.vp` and its claims in `NAME.toml`.

use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use toml::{Table, Value};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// Must hold on the real protocol.
    Claim,
    /// A claim with a binding removed. Each query must fail.
    Variant,
    /// A claim with a binding removed that it does not need. It must still hold.
    Redundant,
    /// A known attack on the real protocol. Each query must fail.
    Limit,
}

#[derive(Debug, Clone)]
pub struct Case {
    pub kind: Kind,
    pub model: String,
    pub name: String,
    pub queries: Vec<String>,
    protocol: String,
}

impl Case {
    pub fn source(&self) -> String {
        let queries = self.queries.join("\n    ");
        format!(
            "// {:?}: {}\n{}\nqueries[\n    {queries}\n]\n",
            self.kind, self.name, self.protocol
        )
    }

    /// Applies one entry of the TOML file to this case.
    fn derive(&self, kind: Kind, entry: &Value) -> Result<Self> {
        let name = text(entry.get("name").context("an entry has no name")?)?;
        let mut case = Self { kind, name: name.into(), ..self.clone() };
        case.edit(entry).with_context(|| format!("in {name:?}"))?;
        Ok(case)
    }

    fn edit(&mut self, entry: &Value) -> Result<()> {
        // A variant cannot have queries of its own, so it covers all those of its claim.
        let keys: &[&str] = match self.kind {
            Kind::Claim => &["name", "replace", "append", "queries", "variant", "redundant"],
            Kind::Limit => &["name", "replace", "append", "queries"],
            Kind::Variant | Kind::Redundant => &["name", "replace"],
        };
        check_keys(entry, keys)?;
        for pair in list(entry, "replace")? {
            let Some([old, new]) = pair.as_array().map(Vec::as_slice) else {
                bail!("a substitution must be [old, new]");
            };
            let (old, new) = (text(old)?, text(new)?);
            ensure!(!old.is_empty() && self.protocol.contains(old), "{old:?} matches nothing");
            self.protocol = self.protocol.replace(old, new);
        }
        if let Some(ending) = entry.get("append") {
            self.protocol = format!("{}\n{}\n", self.protocol, text(ending)?);
        }
        for query in list(entry, "queries")? {
            self.queries.push(text(query)?.into());
        }
        ensure!(!self.queries.is_empty(), "there are no queries");
        Ok(())
    }
}

pub fn load(folder: &Path) -> Result<Vec<Case>> {
    let mut models = BTreeSet::new();
    for file in fs::read_dir(folder)? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "vp" || extension == "toml") {
            models.extend(path.file_stem().map(|stem| stem.to_string_lossy().into_owned()));
        }
    }
    ensure!(!models.is_empty(), "{} has no models", folder.display());
    let read = |file: String| fs::read_to_string(folder.join(&file)).context(file);
    let mut cases = Vec::new();
    for model in models {
        let (protocol, claims) = (read(format!("{model}.vp"))?, read(format!("{model}.toml"))?);
        cases
            .extend(parse(&model, &protocol, &claims).with_context(|| format!("in {model}.toml"))?);
    }
    Ok(cases)
}

fn parse(model: &str, protocol: &str, claims: &str) -> Result<Vec<Case>> {
    let file = Value::Table(claims.parse::<Table>()?);
    check_keys(&file, &["claim", "limit"])?;
    // Without its comments, so that a substitution must match code.
    let code = protocol.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    let base = Case {
        kind: Kind::Claim,
        model: model.into(),
        name: String::new(),
        queries: Vec::new(),
        protocol: code.map(|line| format!("{}\n", line.trim_end())).collect(),
    };
    let mut cases = Vec::new();
    for entry in list(&file, "claim")? {
        let claim = base.derive(Kind::Claim, entry)?;
        ensure!(!list(entry, "variant")?.is_empty(), "{:?} has no variant", claim.name);
        cases.push(claim.clone());
        for (key, kind) in [("variant", Kind::Variant), ("redundant", Kind::Redundant)] {
            for change in list(entry, key)? {
                let case = claim.derive(kind, change)?;
                ensure!(case.protocol != claim.protocol, "{:?} changes nothing", case.name);
                cases.push(case);
            }
        }
    }
    ensure!(!cases.is_empty(), "there are no claims");
    for entry in list(&file, "limit")? {
        cases.push(base.derive(Kind::Limit, entry)?);
    }
    Ok(cases)
}

fn check_keys(entry: &Value, known: &[&str]) -> Result<()> {
    for key in entry.as_table().context("an entry must be a table")?.keys() {
        ensure!(known.contains(&key.as_str()), "unknown key {key:?}");
    }
    Ok(())
}

/// A missing list is empty.
fn list<'a>(entry: &'a Value, key: &str) -> Result<&'a [Value]> {
    let Some(value) = entry.get(key) else { return Ok(&[]) };
    Ok(value.as_array().with_context(|| format!("{key:?} must be a list"))?)
}

fn text(value: &Value) -> Result<&str> {
    value.as_str().with_context(|| format!("{value:?} must be a string"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(variant: &str) -> String {
        let claims = format!("[[claim]]\nname = 'c'\nqueries = ['q']\n{variant}");
        format!("{:#}", parse("m", "code // comment", &claims).unwrap_err())
    }

    #[test]
    fn every_substitution_matches_its_model() {
        load(&crate::repository().join("tests/models")).unwrap();
    }

    #[test]
    fn claim_needs_a_variant_that_changes_the_code() {
        assert!(error("").contains("has no variant"));
        assert!(error("variant = [{ name = 'v' }]").contains("changes nothing"));
        let in_comment = "variant = [{ name = 'v', replace = [['comment', '']] }]";
        assert!(error(in_comment).contains("matches nothing"));
        assert!(error("variant = [{ name = 'v', queries = ['r'] }]").contains("unknown key"));
    }
}
