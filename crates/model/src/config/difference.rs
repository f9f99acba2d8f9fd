//! Whether two configs describe the same computation, so that their weights can be merged.

use super::Config;

impl Config {
    /// The first thing in which `other` has another shape or arithmetic, in words. Special ids, the longest context
    /// and settings of training do not count.
    pub fn difference_from(&self, other: &Self) -> Option<String> {
        if self.architecture() != other.architecture() {
            return Some(format!("architecture ({} against {})", self.architecture(), other.architecture()));
        }
        if self.layers.len() != other.layers.len() {
            return Some(format!("number of layers ({} against {})", self.layers.len(), other.layers.len()));
        }
        let Self { max_positions, padding_id, .. } = *self;
        let (keys, eos_token_ids) = (self.keys.clone(), self.eos_token_ids.clone());
        let mut other = Self { keys, eos_token_ids, max_positions, padding_id, ..other.clone() };
        if let Some((own, theirs)) = self.experts.as_ref().zip(other.experts.as_mut()) {
            (theirs.balance_coefficient, theirs.balanced) = (own.balance_coefficient, own.balanced);
        }
        other.rope.spell_as(&self.rope);
        // By their listings, so that a field that a new family adds is compared too.
        let (own, theirs, mut field) = (format!("{self:#?}"), format!("{other:#?}"), "");
        for (own, theirs) in own.lines().zip(theirs.lines()) {
            let [own, theirs] = [own, theirs].map(|line| line.trim().trim_end_matches(','));
            field = own.split_once(": ").map_or(field, |(name, _)| name);
            if own != theirs {
                let [own, theirs] = [own, theirs].map(|line| line.split_once(": ").map_or(line, |(_, value)| value));
                let field = if field == "frequencies" { "rotary frequencies".into() } else { field.replace('_', " ") };
                return Some(format!("{field} ({own} against {theirs})"));
            }
        }
        None
    }
}
