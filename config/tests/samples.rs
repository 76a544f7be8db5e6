//! The semantic router's own config files give the values in their `SOURCES.md`. They are not ours
//! to ship, so these tests skip when the samples are absent.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use warmroute_config::{Config, load, load_partial};

fn samples() -> Option<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples/semantic-router");
    if !folder.is_dir() {
        // The test runner hides what `eprintln!` writes.
        let _ = writeln!(std::io::stderr(), "skipped: no samples in {}", folder.display());
    }
    folder.is_dir().then_some(folder)
}

fn cells(row: &str) -> Vec<&str> {
    row.trim_matches('|').split('|').map(|cell| cell.trim().trim_matches('`')).collect()
}

fn assert_matches(config: &Config, section: &str) {
    let rows: Vec<_> = section.lines().filter(|line| line.starts_with("| `")).map(cells).collect();
    let refs = config.models.iter().map(|model| model.backends.len() + model.skipped.len());
    assert_eq!(refs.sum::<usize>(), rows.len());
    for row in rows {
        let [model, name, kind, address, weight, upstream] = row[..] else { panic!("{row:?}") };
        let model = config.models.iter().find(|known| known.name == model).unwrap();
        if kind == "replica" {
            let backend = model.backends.iter().find(|backend| backend.name == name).unwrap();
            assert_eq!(format!("http://{}", backend.source), address);
            assert_eq!((backend.weight.to_string().as_str(), &backend.tls), (weight, &None));
        } else {
            let skipped = model.skipped.iter().find(|skipped| skipped.name == name).unwrap();
            let reason = if kind == "hosted" { "hosted API" } else { "has no `endpoint`" };
            assert!(skipped.why.contains(reason), "{skipped:?}");
        }
        let aliases = if upstream == model.name { vec![] } else { vec![upstream] };
        assert_eq!(model.aliases, aliases);
    }
    let loras: BTreeMap<_, Vec<_>> = (section.lines())
        .filter(|line| line.starts_with("LoRA names"))
        .map(|line| line.split('`').skip(1).step_by(2))
        .map(|mut names| (names.next().unwrap(), names.collect()))
        .collect();
    for model in &config.models {
        assert_eq!(model.adapters, loras.get(model.name.as_str()).cloned().unwrap_or_default());
    }
}

#[test]
fn every_sample_gives_its_listed_values() {
    let Some(folder) = samples() else { return };
    let sources = fs::read_to_string(folder.join("SOURCES.md")).unwrap();
    let sections: Vec<_> = sources.split("\n## ").skip(1).collect();
    assert_eq!(sections.len(), fs::read_dir(&folder).unwrap().count() - 1);
    for section in sections {
        let file = folder.join(section.lines().next().unwrap());
        let config = load_partial(&file).unwrap();
        assert_matches(&config, section);
        assert!(config.warnings.iter().all(|warning| !warning.contains("unknown key")));
        assert_eq!(load(&file).is_ok(), section.contains("| replica |"), "{}", file.display());
    }
}

#[test]
fn a_sample_gives_the_same_models_in_a_config_map() {
    let Some(folder) = samples() else { return };
    let bare = folder.join("reference.yaml");
    let indented = fs::read_to_string(&bare).unwrap().replace('\n', "\n    ");
    let wrapped = tempfile::NamedTempFile::new().unwrap();
    fs::write(&wrapped, format!("kind: ConfigMap\ndata:\n  config.yaml: |\n    {indented}"))
        .unwrap();
    assert_eq!(load(wrapped.path()).unwrap().models, load(&bare).unwrap().models);
}
