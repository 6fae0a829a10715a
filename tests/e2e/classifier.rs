//! Observers that try to sort packets by what their headers show.

/// A packet's true class, and its header as fields.
pub type Labelled = (usize, Vec<u64>);

pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// For each field and each way of comparing it: how often the packet that is nearest in it is of
/// the same class. Returns the best of these shares.
pub fn nearest_neighbour(packets: &[Labelled]) -> f64 {
    let distances: [fn(u64, u64) -> u64; 3] =
        [u64::abs_diff, |a, b| a ^ b, |a, b| (a ^ b).count_ones().into()];
    let score = |field: usize, distance: fn(u64, u64) -> u64| {
        let values = Vec::from_iter(packets.iter().map(|(class, fields)| (*class, fields[field])));
        let right = values.iter().enumerate().filter(|(index, (class, value))| {
            // Ties go to the next packet, so that a constant field favours no class.
            let others = values[index + 1..].iter().chain(&values[..*index]);
            others.min_by_key(|other| distance(*value, other.1)).is_some_and(|it| it.0 == *class)
        });
        right.count() as f64 / values.len() as f64
    };
    let fields = 0..packets[0].1.len();
    fields.flat_map(|field| distances.map(|distance| score(field, distance))).fold(0.0, f64::max)
}

/// Learns how often each class has each value of each byte from half of the packets, and returns
/// the share of the rest that it sorts rightly.
pub fn naive_bayes(packets: &[Labelled], classes: usize) -> f64 {
    let bytes = |fields: &[u64]| Vec::from_iter(fields.iter().flat_map(|it| it.to_be_bytes()));
    let (training, test) = packets.split_at(packets.len() / 2);
    let mut counts = vec![vec![[1f64; 256]; 8 * packets[0].1.len()]; classes];
    for (class, fields) in training {
        (counts[*class].iter_mut().zip(bytes(fields)))
            .for_each(|(it, byte)| it[usize::from(byte)] += 1.0);
    }
    let totals = Vec::from_iter(counts.iter().map(|it| it[0].iter().sum::<f64>()));
    let right = test.iter().filter(|(class, fields)| {
        let bytes = bytes(fields);
        let score = |guess: usize| -> f64 {
            let each = counts[guess].iter().zip(&bytes);
            each.map(|(it, byte)| (it[usize::from(*byte)] / totals[guess]).ln()).sum()
        };
        (0..classes)
            .map(|guess| (score(guess), guess))
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .unwrap()
            .1
            == *class
    });
    right.count() as f64 / test.len() as f64
}
