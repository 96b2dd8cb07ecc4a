//! The rows of an SQLite file, as bytes. The file is a user's, so root gives it to no database engine.

const HEADER: &[u8] = b"SQLite format 3\0";
const TABLE_LEAF: u8 = 13;

/// The rows of all tables, and perhaps some that have been deleted. Together they are no larger than the file.
pub fn rows(file: &[u8]) -> Option<impl Iterator<Item = Vec<u8>>> {
    let size = number(file.strip_prefix(HEADER)?, 0, 2).map(|size| if size == 1 { 65_536 } else { size })?;
    let usable = size.checked_sub(number(file, 20, 1)?).filter(|usable| *usable >= 480)?;
    // The first page has only the schema.
    let leaves = file.chunks_exact(size).skip(1).filter(|page| page[0] == TABLE_LEAF);
    let cells = leaves.flat_map(|page| {
        (0..number(page, 3, 2).unwrap_or(0)).map_while(|cell| page.get(number(page, 8 + 2 * cell, 2)?..))
    });
    let mut budget = file.len();
    Some(cells.filter_map(move |cell| {
        let (length, rest) = varint(cell)?;
        budget = budget.checked_sub(length)?;
        row(file, (size, usable), length, varint(rest)?.1)
    }))
}

/// What does not fit the cell is in a chain of pages, each of which begins with the number of the next.
fn row(file: &[u8], (size, usable): (usize, usize), length: usize, cell: &[u8]) -> Option<Vec<u8>> {
    let (most, least) = (usable - 35, (usable - 12) * 32 / 255 - 23);
    if length <= most {
        return Some(cell.get(..length)?.to_vec());
    }
    let local = Some(least + (length - least) % (usable - 4)).filter(|it| *it <= most).unwrap_or(least);
    let (mut row, mut next) = (cell.get(..local)?.to_vec(), number(cell, local, 4)?);
    while row.len() < length {
        let page = file.get(next.checked_sub(1)?.checked_mul(size)?..)?.get(..usable)?;
        row.extend(page[4..].iter().take(length - row.len()));
        next = number(page, 0, 4)?;
    }
    Some(row)
}

fn number(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    Some(bytes.get(at..at + width)?.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
}

/// One that needs over four bytes is no length or row that is wanted.
fn varint(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (own, rest) = bytes.split_at(bytes.iter().take(4).position(|byte| *byte < 0x80)? + 1);
    Some((own.iter().fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f)), rest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Made by SQLite with pages of 512 bytes: one table, with the texts `short` and 1,500 times `x`.
    const FILE: &[u8] = include_bytes!("two-rows.sqlite");

    #[test]
    fn a_row_is_whole_also_if_it_spills_over_its_page() {
        let rows = Vec::from_iter(rows(FILE).unwrap());
        assert!(rows.len() == 2 && rows[0].ends_with(b"short") && rows[1].ends_with(&[b'x'; 1500]));
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn a_damaged_file_gives_no_more_than_it_has(damage in prop::collection::vec((0..FILE.len(), any::<u8>()), 1..200)) {
            let mut file = FILE.to_vec();
            damage.into_iter().for_each(|(at, byte)| file[at] = byte);
            prop_assert!(rows(&file).into_iter().flatten().map(|row| row.len()).sum::<usize>() <= file.len());
        }
    }
}
