//! The CSV file of a sweep, which grows as the sweep goes, so that an interrupted one can go on.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use dsc_models::text_file;
use serde::Serialize;

use crate::{Error, Result};

/// The headings and the rows of a sweep.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Sheet {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

/// A sweep's file, open for more rows.
pub struct SweepFile {
    path: PathBuf,
    file: File,
    /// The rows that the file had when it was opened.
    pub(crate) earlier: Vec<Vec<String>>,
}

impl Sheet {
    /// Reads a sweep to draw it.
    pub fn read(path: &Path) -> Result<Self> {
        let bad = |problem: String| Error::BadSweep { path: path.to_owned(), problem };
        let sheet = Self::parse(&text_file::read(path).map_err(|cause| bad(cause.to_string()))?).map_err(bad)?;
        let column = |name| sheet.columns.iter().position(|column| column == name);
        let (Some(_), Some(seconds)) = (column("kernel"), column("seconds")) else {
            return Err(bad("it has no columns `kernel` and `seconds`".to_owned()));
        };
        let is_time =
            |cell: &str| cell.is_empty() || cell.parse::<f64>().is_ok_and(|time| time.is_finite() && time >= 0.0);
        match sheet.rows.iter().position(|row| !is_time(&row[seconds])) {
            Some(row) => {
                Err(bad(format!("in line {}, `{}` is no time", row + 2, sheet.rows[row][seconds].escape_debug())))
            }
            None => Ok(sheet),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let records = csv::ReaderBuilder::new()
            .has_headers(false)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes())
            .into_deserialize();
        let mut rows = records.collect::<Result<Vec<Vec<String>>, _>>().map_err(|error| error.to_string())?.into_iter();
        Ok(Self { columns: rows.next().unwrap_or_default(), rows: rows.collect() })
    }
}

impl SweepFile {
    /// Opens or makes the file of a sweep with these `columns`. Any other file is refused.
    pub fn open(path: &Path, columns: &[&str]) -> Result<Self> {
        let failed = |cause| dsc_driver::Error::Write { path: path.to_owned(), cause };
        let file = File::options().create(true).append(true).open(path).map_err(failed)?;
        let mut sweep = Self { path: path.to_owned(), file, earlier: Vec::new() };
        if sweep.file.metadata().map_err(failed)?.len() == 0 {
            return sweep.add(&[columns.iter().map(ToString::to_string).collect()]).map(|()| sweep);
        }
        // Rows are added as UTF-8, so a file that an editor has saved in another encoding will not do.
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let sheet = Sheet::parse(&text).ok().filter(|sheet| sheet.columns == columns);
        sweep.earlier = sheet.ok_or_else(|| Error::OtherSweep { path: path.to_owned() })?.rows;
        if !text.ends_with('\n') {
            sweep.file.write_all(b"\n").map_err(failed)?;
        }
        Ok(sweep)
    }

    /// Adds `rows` in one write, so that an interruption leaves all of them or none.
    pub fn add(&mut self, rows: &[Vec<String>]) -> Result<()> {
        let mut text = csv::Writer::from_writer(Vec::new());
        rows.iter().try_for_each(|row| text.write_record(row)).expect("all rows have the same columns");
        let text = text.into_inner().expect("a vector takes any bytes");
        Ok(self.file.write_all(&text).map_err(|cause| dsc_driver::Error::Write { path: self.path.clone(), cause })?)
    }
}

/// Makes a cell of a user's `text`, quoted so that no spreadsheet takes it for a formula.
pub(crate) fn plain(text: &str) -> String {
    let text = text.trim();
    if text.starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err() {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}

/// A cell for a share, in percent.
pub(crate) fn percent(share: Option<f64>) -> String {
    share.filter(|share| share.is_finite()).map(|share| format!("{:.1}", 100.0 * share)).unwrap_or_default()
}

pub(crate) fn seconds(time: Option<f64>) -> String {
    time.filter(|time| time.is_finite()).map(|time| format!("{time:.9}")).unwrap_or_default()
}
