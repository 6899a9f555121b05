//! An action's `schema`, `protobuf` and `avro`: the files that describe its payload and its reply.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use apache_avro::schema::{Name, ResolvedSchema, Schema};
use jsonschema::{Retrieve, Uri};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};
use prost_reflect::{DescriptorPool, MessageDescriptor};
use protox::file::{File, FileResolver, GoogleFileResolver};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::validator::{Explainer, SchemaValidator, limit_references};
use crate::config::values::PATH_SEGMENT;
use crate::error::{nearest, nearest_hint};

/// One file for the payload, or one for each side.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum SchemaFiles {
    Payload(PathBuf),
    Each(SchemaPair),
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SchemaPair {
    payload: Option<PathBuf>,
    reply: Option<PathBuf>,
}

// By hand, since an untagged enum would only say that no variant matched.
impl<'de> Deserialize<'de> for SchemaFiles {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Value::deserialize(from)? {
            Value::String(file) => Ok(Self::Payload(file.into())),
            pair => SchemaPair::deserialize(pair).map(Self::Each).map_err(de::Error::custom),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProtobufTypes {
    /// A `.proto` file, or a descriptor set as `protoc --include_imports -o` writes it.
    file: PathBuf,
    /// The full name of the payload's message, such as `stock.Reserve`.
    payload: Option<String>,
    reply: Option<String>,
}

/// The compiled schemas of a payload or of a reply.
#[derive(Clone, Debug, Default)]
pub struct PayloadSchemas {
    pub schema: Option<SchemaValidator>,
    /// `schema` with what it refers to written in, for the catalog.
    pub schema_text: Option<Box<RawValue>>,
    pub protobuf: Option<MessageDescriptor>,
    pub avro: Option<AvroSchema>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AvroSchema {
    pub root: Schema,
    /// What each `Schema::Ref` stands for.
    pub names: HashMap<Name, Schema>,
}

impl AvroSchema {
    pub fn parse(json: Value) -> Result<Self> {
        let root = Schema::parse(json)?;
        let resolved = ResolvedSchema::new(&root)?;
        let names =
            resolved.get_names().iter().map(|(name, &schema)| (name.clone(), schema.clone())).collect();
        Ok(Self { root, names })
    }
}

impl SchemaFiles {
    pub(super) fn load<T>(
        &mut self,
        folder: &Path,
        read: &mut Vec<PathBuf>,
        parse: fn(&Path, &mut Vec<PathBuf>) -> Result<T>,
    ) -> Result<[Option<T>; 2]> {
        let (payload, reply) = match self {
            Self::Payload(file) => (Some(file), None),
            Self::Each(pair) => (pair.payload.as_mut(), pair.reply.as_mut()),
        };
        ensure!(payload.is_some() || reply.is_some(), "name a file for `payload`, `reply` or both");
        let mut load = |file: &mut PathBuf| {
            *file = folder.join(&*file);
            read.push(file.clone());
            parse(file, read).with_context(|| file.display().to_string())
        };
        Ok([payload.map(&mut load).transpose()?, reply.map(&mut load).transpose()?])
    }
}

fn read_text(file: &Path) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(file)?.trim_start_matches('\u{feff}').to_owned())
}

pub(super) fn read_json(file: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(file)?).context("not valid JSON")
}

pub(in crate::config) fn json_schema(
    file: &Path,
    read: &mut Vec<PathBuf>,
) -> Result<(SchemaValidator, Box<RawValue>)> {
    const IN_PATH: &AsciiSet = &PATH_SEGMENT.remove(b'/');
    let (path, referenced) = (std::path::absolute(file)?, LocalRefRetriever::default());
    let options = jsonschema::options()
        .with_base_uri(format!("file://{}", utf8_percent_encode(&path.to_string_lossy(), IN_PATH)))
        .with_retriever(referenced.clone());
    let schema = read_json(file)?;
    let validator = options.build(&schema);
    read.append(&mut referenced.0.lock());
    let validator = validator.map_err(|error| match error.instance_path().as_str() {
        "" => anyhow!("not a valid JSON Schema: {error}"),
        path => anyhow!("not a valid JSON Schema at {path}: {error}"),
    })?;
    let text = to_raw_value(&options.dereference(&schema)?)?;
    // Only the references of a cycle are left in the text.
    let is_recursive =
        [r#""$ref""#, r#""$dynamicRef""#, r#""$recursiveRef""#].iter().any(|key| text.get().contains(key));
    let explainer =
        is_recursive.then(|| Explainer::new(options.with_retriever(ForExplainer(referenced)), schema));
    Ok((SchemaValidator { validator, explainer: explainer.flatten() }, text))
}

struct ForExplainer(LocalRefRetriever);

impl Retrieve for ForExplainer {
    fn retrieve(&self, uri: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        let mut schema = self.0.retrieve(uri)?;
        limit_references(&mut schema);
        Ok(schema)
    }
}

/// Follows a `$ref` to another file, and to nothing else. It notes the files, so that they are watched.
#[derive(Clone, Default)]
struct LocalRefRetriever(Arc<Mutex<Vec<PathBuf>>>);

impl Retrieve for LocalRefRetriever {
    fn retrieve(&self, uri: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        let path = uri.as_str().strip_prefix("file://").filter(|path| path.starts_with('/'));
        let path = path.ok_or("a `$ref` may name a local file, but nothing is fetched")?;
        let file = PathBuf::from(&*percent_decode_str(path).decode_utf8()?);
        self.0.lock().push(file.clone());
        read_json(&file).map_err(|cause| format!("{cause:#}").into())
    }
}

impl ProtobufTypes {
    pub(super) fn load(
        &mut self,
        folder: &Path,
        read: &mut Vec<PathBuf>,
    ) -> Result<[Option<MessageDescriptor>; 2]> {
        ensure!(
            self.payload.is_some() || self.reply.is_some(),
            "name a message for `payload`, `reply` or both"
        );
        self.file = folder.join(&self.file);
        let pool = descriptors(&self.file, read).with_context(|| self.file.display().to_string())?;
        let find = |name: &String| {
            pool.get_message_by_name(name).with_context(|| {
                let messages: Vec<_> = pool.all_messages().collect();
                let hint =
                    nearest_hint(nearest(name, messages.iter().map(MessageDescriptor::full_name)).as_slice());
                format!("{} has no message `{name}`{hint}", self.file.display())
            })
        };
        Ok([self.payload.as_ref().map(find).transpose()?, self.reply.as_ref().map(find).transpose()?])
    }
}

fn descriptors(file: &Path, read: &mut Vec<PathBuf>) -> Result<DescriptorPool> {
    let content = std::fs::read(file)?;
    if !file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("proto")) {
        read.push(file.to_owned());
        return DescriptorPool::decode(&content[..]).context("not named *.proto, and not a descriptor set");
    }
    let folder = file.parent().unwrap_or(Path::new(""));
    let mut compiler = protox::Compiler::with_file_resolver(ProtoFileResolver(folder.to_owned()));
    // Only the debug form of the compiler's error has the line.
    compiler.open_file(file.file_name().unwrap_or_default()).map_err(|error| anyhow!("{error:?}"))?;
    read.extend(compiler.files().map(|source| folder.join(source.name())).filter(|path| path.exists()));
    Ok(compiler.descriptor_pool())
}

/// The `.proto` files under a folder, and the well-known ones. The compiler's own reader fails on a BOM.
struct ProtoFileResolver(PathBuf);

impl FileResolver for ProtoFileResolver {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match read_text(&self.0.join(name)) {
            Ok(source) => File::from_source(name, &source),
            Err(error) if error.kind() == ErrorKind::NotFound => GoogleFileResolver::new().open_file(name),
            Err(error) => Err(protox::Error::new(error)),
        }
    }
}
