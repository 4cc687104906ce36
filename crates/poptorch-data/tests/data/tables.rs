//! Tables as people save them.

use std::fs;

use poptorch_data::{Column, DataError, DataFile, Decimal, Header, Table, TableHints, write_csv};
use poptorch_tensor::{DType, Tensor};

fn open(bytes: impl AsRef<[u8]>, hints: &TableHints) -> Result<Table, DataError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let DataFile::Table(table) = DataFile::open(&file, hints)? else { panic!("it is not taken for a table") };
    Ok(table)
}

/// The numbers of all columns but the last, and that one's labels as text.
fn read(bytes: impl AsRef<[u8]>, hints: &TableHints) -> Result<(Vec<f64>, Vec<String>), DataError> {
    let table = open(bytes, hints)?;
    let mut columns = table.data_columns();
    let labels = table.labels(columns.pop().unwrap())?;
    let text = |at: i128| labels.classes.as_ref().map_or(at.to_string(), |classes| classes[at as usize].clone());
    let numbers = table.numbers(&columns, DType::F64)?.read()?.values::<f64>()?.to_vec();
    Ok((numbers, labels.values.scalars().map(|label| text(label.to_i128())).collect()))
}

#[test]
fn each_way_to_save_a_table_gives_the_same_values() {
    const ROWS: &str = "1.5,-2,cat\n0.25,1200,dog\n3,0.5,cat\n";
    let clean = format!("a,b,label\n{ROWS}");
    let utf16 = |to_bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{}", clean.replace(',', "\t").replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(to_bytes)
            .collect()
    };
    let texts = [
        clean.clone(),
        ROWS.into(),
        clean.trim_end().into(),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace(',', "\t"),
        clean.replace(',', "|"),
        clean.replace(',', " , "),
        clean.replace(',', ";"),
        clean.replace(',', ";").replace('.', ","),
        clean.replace(',', "\t").replace('.', ","),
        format!("sep=;\n{}", clean.replace(',', ";")),
        format!("# {}", clean.replace(',', "  ")),
        format!("# {clean}"),
        format!("Animals\n\n{clean}"),
        format!("Animals\n{ROWS}"),
        format!("Animals, weighed, by me\n\n{clean}"),
        "\"a\" \"b\" \"label\"\n\"1\" 1.5 -2 \"cat\"\n\"2\" 0.25 1200 \"dog\"\n\"3\" 3 0.5 \"cat\"\n".into(),
        format!("Animals, 2024\nweighed by me,,\n,,\n{clean}"),
        format!("Report;;\n\n{}", clean.replace(',', ";").replace('.', ",")),
        clean.replace('\n', "\n\n,,\n"),
        clean.replace('\n', ",\n"),
        format!("0,1,label\n{}", ROWS.replace("-2", "-2.0").replace("3,", "3.0,").replace("1200", "1200.0")),
        ",a,b,label\n0,1.5,-2,cat\n1,0.25,1200,dog\n2,3,0.5,cat\n".into(),
        ",0,1,2\n0,1.5,-2,cat\n1,0.25,1200,dog\n2,3,0.5,cat\n".into(),
        "Unnamed: 0,a,b,label\n0,1.5,-2,cat\n1,0.25,1200,dog\n2,3,0.5,cat\n".into(),
        "\"\",\"a\",\"b\",\"label\"\r\n\"x\",\"1.5\",\"-2\",\"cat\"\r\n\"y\",\"0.25\",\"1,200.0\",\"dog\"\r\n\"z\",3,.5,cat".into(),
        "a,b,label\n\"1,5\",\u{2212}2,cat\n\"0,25\",1\u{a0}200,dog\n3e0,\"0,5\",cat\n".into(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        let case = String::from_utf8_lossy(&bytes);
        let (numbers, labels) =
            read(&bytes, &TableHints::default()).unwrap_or_else(|error| panic!("{case:?}: {error}"));
        assert_eq!(numbers, [1.5, -2.0, 0.25, 1200.0, 3.0, 0.5], "{case:?}");
        assert_eq!(labels, ["cat", "dog", "cat"], "{case:?}");
    }
}

#[test]
fn what_is_wrong_or_in_doubt_is_named_with_its_row_and_column() {
    for (text, expected) in [
        (&b"a,b,y\n1,2,0\n\n3,x,1\n5,6,0\n7,8,1\n"[..], "row 4, column 2 (`b`): `x` is no number"),
        (b"a,b,y\r\n1,2,0\r\n\r\n3,,1\r\n5,6,0", "row 4, column 2 (`b`): the cell is empty"),
        (b"1,x,0\n3,4,1\n5,6,0\n", "row 1, column 2: `x`"),
        (b"a,b,y\nNA,NA,NA\n3,4,1\n5,6,0\n", "row 2, column 3 (`y`): `NA`"),
        (b"a,b,y\ncm,cm,kind\n3,4,1\n5,6,0\n", "row 2, column 3 (`y`): `kind`"),
        (b"a,b,y\n1,nan,0\n3,4,1\n", "`nan` is no number"),
        (b"a,b,y\n1,1e999,0\n3,4,1\n", "`1e999` is no number"),
        (b"a,b,y\n1,2,u\n3,4,\n5,6,v\n", "row 3, column 3 (`y`): the cell is empty"),
        (b"a,b,y\n1,2,0\n3,4\n5,6,1\n", "row 3 has 2 cells but the table has 3"),
        (b"1,2\n3,4,1\n5,6,1\n", "row 1 has 2 cells"),
        (b"a,b,y\n1,2,0\n3,4,5,1\n5,6,1\n", "row 3 has 4 cells"),
        (b"a,b,y\n1,2,u\n3,4,v\n1,2,u\n5,6,\"v\n7,8,u\n", "row 5 opens a quote"),
        (b"a,b,y\n1,2,u\na,b,y\n3,4,v\n1,2,u\n", "row 3 repeats the header"),
        (b"a,b,y\n1,2,caf\xe9\n", "row 2 is not UTF-8"),
        (b"a;b;y\n1.234;2;0\n3;4;1\n", "row 2, column 1 (`a`): `1.234` may be a fraction or thousands"),
        (b"a;b;y\n1,234;2;0\n3;4;1\n", "`1,234` may be a fraction"),
        (b"a;b;y\n1,5;2.345;0\n3;4;1\n", "`2.345` may be a fraction"),
        (b"a;b;y\n1,5;2.5;0\n3;4;1\n", "`2.5` has another decimal mark"),
        (b"0,1,2\n5,3,1\n4,4,0\n", "row 1 counts upwards"),
        (b"0,1,kind\n5,3,u\n4,4,v\n", "row 1 counts upwards"),
        (b"a,b,y\n1,2,u\n3,4,\"v", "row 3 opens a quote"),
        (b"400,410,kind\n5,3,u\n4,4,u\n2,1,u\n", "row 1 counts upwards"),
        (b"2001,2002,2003,2004\n5,3,1,0\n4,4,0,1\n", "row 1 counts upwards"),
        (b"a,b,y\n1,2,u\n3,4,NA\n5,6,v\n", "row 3, column 3 (`y`): `NA` stands for a missing label"),
        (b"\n\n", "no table with a row of data"),
    ] {
        let message = read(text, &TableHints::default()).unwrap_err().to_string();
        assert!(message.contains(expected), "{:?}: {message}", String::from_utf8_lossy(text));
    }
}

#[test]
fn hints_settle_what_is_in_doubt() {
    for (text, header, decimal, expected) in [
        ("0,1,2\n5,3,1\n", Some(Header::Present), None, &[5.0, 3.0][..]),
        ("0,1,2\n5,3,1\n", Some(Header::Absent), None, &[0.0, 1.0, 5.0, 3.0]),
        ("1.234;2,000;0\n", None, Some(Decimal::Point), &[1.234, 2000.0]),
        ("1.234;2,000;0\n", None, Some(Decimal::Comma), &[1234.0, 2.0]),
        ("2019,2020,Kind\n5,3,u\n4,2,v\n", None, None, &[5.0, 3.0, 4.0, 2.0]),
    ] {
        let mut hints = TableHints::default();
        (hints.header, hints.decimal, hints.names) = (header, decimal, vec!["kind".into()]);
        assert_eq!(read(text, &hints).unwrap().0, expected, "{text}");
    }
}

#[test]
fn a_column_is_found_in_any_letter_case_unless_two_are_called_so() {
    let table = open("Größe,x,X,y,y\n1,2,3,4,5\n", &TableHints::default()).unwrap();
    assert_eq!(["GRÖßE", "X", "z"].map(|name| table.find(name).unwrap()), [Some(0), Some(2), None]);
    assert!(table.find("y").unwrap_err().to_string().contains("several columns are called `y`"));
}

#[test]
fn written_labels_stay_text_and_read_back() {
    let labels = ["=1+1", "@home", "-x", "007", "1-2", "1e5", "TRUE", "7", "3d, \"big\"", "größe", "'tis"];
    let folder = tempfile::tempdir().unwrap();
    let (path, scores) = (folder.path().join("out.csv"), Tensor::new([11], &[-0.1_f32; 11]).unwrap());
    let columns =
        [Column::Numbers(vec!["+y".into()], scores), Column::Text("label".into(), labels.map(String::from).into())];
    write_csv(&path, &columns).unwrap();
    let cells =
        ["'=1+1", "'@home", "'-x", "'007", "'1-2", "'1e5", "'TRUE", "7", "\"3d, \"\"big\"\"\"", "größe", "''tis"];
    let text = fs::read_to_string(&path).unwrap();
    assert_eq!(text, format!("\u{feff}'+y,label\n{}", cells.map(|cell| format!("-0.1,{cell}\n")).concat()));
    assert_eq!(read(text, &TableHints::default()).unwrap().1, labels);
}
