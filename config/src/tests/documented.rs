//! The manual, the examples and the schema agree with the loader.

use std::fs;

use serde_json::Value;

use super::*;
use crate::environment::Process;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// The YAML blocks of a Markdown page, which may be indented in a list.
fn yaml_blocks(page: &str) -> Vec<String> {
    let mut blocks = Vec::new();
    let mut lines = page.lines();
    while let Some(fence) = lines.find(|line| line.trim() == "```yaml") {
        let indent = fence.len() - fence.trim_start().len();
        let block = lines.by_ref().take_while(|line| line.trim() != "```");
        blocks.push(block.map(|line| format!("{}\n", line.get(indent..).unwrap_or(""))).collect());
    }
    blocks
}

/// A reader's machine, on which the secrets that a config names exist.
struct Reader(Memory);

impl Environment for Reader {
    fn variable(&self, name: &str) -> Option<String> {
        (name.contains("KEY") || name.contains("TOKEN")).then(|| format!("value-of-{name}"))
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        match path.extension() {
            Some(yaml) if yaml == "yaml" => self.0.read(path).or_else(|_| Process.read(path)),
            _ => Ok("placeholder".into()),
        }
    }

    fn exists(&self, _: &Path) -> bool {
        true
    }
}

/// A block whose first line is `# NAME.yaml` can be imported by the other blocks of its page.
#[test]
fn every_documented_config_loads() {
    let mut files = [files_in(&root().join("docs")), files_in(&root().join("examples"))].concat();
    files.extend(fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().path()));
    let mut outcomes = Vec::new();
    for file in files {
        if file.ends_with("warmroute.yaml") {
            outcomes.push(Loader::new(&Reader(Memory::default())).load(&file, Needs::Backend));
        }
        if file.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let blocks = yaml_blocks(&fs::read_to_string(&file).unwrap());
        let mut reader = Reader(Memory::default());
        for block in &blocks {
            if let Some(name) = block.lines().next().and_then(|line| line.strip_prefix("# ")) {
                reader.0.files.insert(file.with_file_name(name), block.clone().into());
            }
        }
        for block in blocks {
            let has = |key| block.lines().any(|line| line.starts_with(key));
            let needs = match (has("providers:"), has("warmroute:")) {
                (true, _) => Needs::Backend,
                (false, true) => Needs::Nothing,
                (false, false) => continue,
            };
            let path = file.with_extension("md.yaml");
            reader.0.files.insert(path.clone(), block.into());
            outcomes.push(Loader::new(&reader).load(&path, needs));
        }
    }
    assert!(outcomes.len() >= 4, "the manual's configs were not found");
    let faults: Vec<_> = (outcomes.into_iter())
        .flat_map(|outcome| outcome.map_or_else(|error| vec![error.to_string()], |it| it.warnings))
        .collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_manual_names_every_key() {
    let manual = fs::read_to_string(root().join("docs/configuration.md")).unwrap();
    let schema = crate::schema();
    let types = schema["definitions"].as_object().unwrap().values();
    let keys = types.filter_map(|it| it["properties"].as_object()).flat_map(|keys| keys.keys());
    let named =
        |key: &str| ["`", "."].iter().any(|before| manual.contains(&format!("{before}{key}`")));
    let missing: Vec<_> = keys.filter(|key| !named(key)).collect();
    assert!(missing.is_empty(), "docs/configuration.md lacks {missing:?}");
}

#[test]
fn the_shipped_schema_is_current() {
    let shipped = fs::read(root().join("schema/warmroute.schema.json")).unwrap();
    let shipped: Value = serde_json::from_slice(&shipped).unwrap();
    assert!(shipped == crate::schema(), "the schema is out of date: run `make schema`");
    assert_eq!(shipped["definitions"]["FailOpen"]["enum"], serde_json::json!(["envoy", "ledger"]));
}
