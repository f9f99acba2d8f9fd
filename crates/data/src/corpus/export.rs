//! Writes prepared data as Parquet, which trains again as pretokenized data.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ListArray, RecordBatch, StringArray};
use flashover_files::write_atomically_with;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;

use super::packing::next_window;
use super::prepare::PreparedData;
use crate::example::{Example, Examples};

const FORMAT_VERSION: &str = "1";
const ROW_GROUP_EXAMPLES: usize = 1 << 14;

impl PreparedData {
    /// Writes `train_dataset/ds_00000.parquet` and `validation_dataset/ds_00000.parquet` under `folder`, each if there
    /// is such data, and returns their paths. Streamed data is written for one pass.
    pub fn write(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        if let Some(training) = &self.training {
            let names: Vec<_> = training.sources().iter().map(|(name, _)| name.as_str()).collect();
            paths.push(write(training.in_order(), &names, &folder.join("train_dataset"))?);
        }
        if !self.validation.is_empty() {
            let names: Vec<_> = self.validation.iter().map(|set| set.name()).collect();
            let examples = self.validation.clone().into_iter().enumerate().flat_map(|(number, set)| {
                set.in_order().map(move |example| example.map(|example| example.of_source(number)))
            });
            paths.push(write(Box::new(examples), &names, &folder.join("validation_dataset"))?);
        }
        Ok(paths)
    }
}

/// `names` are those of the examples' sources.
fn write(examples: Examples, names: &[&str], folder: &Path) -> Result<PathBuf> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let path = folder.join("ds_00000.parquet");
    let version = KeyValue::new("flashover_format_version".into(), FORMAT_VERSION.to_string());
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    let properties = properties.set_key_value_metadata(Some(vec![version])).build();
    let mut examples = examples.fuse();
    write_atomically_with(&path, |file| {
        let mut writer = ArrowWriter::try_new(file, table(&[], names)?.schema(), Some(properties))?;
        while let Some(window) = next_window(&mut examples, ROW_GROUP_EXAMPLES)? {
            writer.write(&table(&window, names)?)?;
            writer.flush()?;
        }
        writer.close()?;
        Ok(())
    })?;
    Ok(path)
}

fn table(examples: &[Example], names: &[&str]) -> Result<RecordBatch> {
    let column = |values: fn(&Example) -> Vec<i32>| -> ArrayRef {
        let lists = examples.iter().map(|example| Some(values(example).into_iter().map(Some)));
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists))
    };
    let lengths = column(|example| example.sequences().map(|sequence| sequence.ids.len() as i32).collect());
    let sources: StringArray = examples.iter().map(|example| Some(names[example.source? as usize])).collect();
    Ok(RecordBatch::try_from_iter_with_nullable([
        ("input_ids", column(|example| example.ids().iter().map(|&id| id as i32).collect()), false),
        ("labels", column(|example| example.labels().to_vec()), false),
        ("seq_lengths", lengths, false),
        ("source", Arc::new(sources), true),
    ])?)
}
