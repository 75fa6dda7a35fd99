//! Traefik's middlewares, as steps of a rule.

use std::{collections::BTreeMap, time::Duration};

use super::{
    labels::{Labels, Options, boolean, list, local_name, number, unsupported},
    rule::{BasicAuth, Compression, Cors, Login, Step, compile_pattern},
};
use crate::{
    ids::ServiceName,
    model::{
        ForwardAuth, RateLimit, SecretSource, check_header, check_origin, check_path, decode_path,
        parse_network, password_hashes,
    },
};

/// Per router, with chains expanded. This also stops a chain that includes itself.
const MAX_MIDDLEWARES: usize = 32;

/// The error says why a router that needs them is closed.
pub type Steps = Result<Vec<Step>, String>;

/// Every middleware of the mesh, by name.
pub struct Definitions<'a>(BTreeMap<&'a str, Vec<Definition<'a>>>);

/// A middleware's options, and the service whose labels have them.
type Definition<'a> = (&'a ServiceName, &'a Options<'a>);

impl<'a> Definitions<'a> {
    pub fn new(services: impl Iterator<Item = (&'a ServiceName, &'a Labels<'a>)>) -> Self {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (service, labels) in services {
            for (name, options) in &labels.middlewares {
                let known = all.entry(name.as_str()).or_default();
                if known.iter().all(|(other, _)| *other != service) {
                    known.push((service, options));
                }
            }
        }
        Self(all)
    }

    /// The steps of the middlewares in `references`, for a router of `service`.
    pub fn steps(&self, service: &ServiceName, own: &Labels, references: &str) -> Steps {
        let (mut steps, mut pending) = (Vec::new(), list(references).collect::<Vec<_>>());
        for _ in 0..=MAX_MIDDLEWARES {
            if pending.is_empty() {
                return Ok(steps);
            }
            let name = local_name(pending.remove(0));
            let (owner, options) = match own.middlewares.get(&name) {
                Some(options) => (service, options),
                None => self.find(service, &name)?,
            };
            match options.get("chain.middlewares").filter(|_| options.len() == 1) {
                Some(chain) => drop(pending.splice(..0, list(chain))),
                None => {
                    steps.extend(read(owner, options).map_err(|why| format!("in `{name}`, {why}"))?)
                }
            }
        }
        Err(format!("the router has over {MAX_MIDDLEWARES} middlewares"))
    }

    /// The project's own, or else the one that other projects agree on.
    fn find(&self, service: &ServiceName, name: &str) -> Result<Definition<'a>, String> {
        let all = self.0.get(name).map_or(&[][..], Vec::as_slice);
        let is_near = |other: &ServiceName| other.project == service.project;
        let has_near = all.iter().any(|(other, _)| is_near(other));
        let mut found = all.iter().filter(|(other, _)| is_near(other) == has_near);
        let undefined = || format!("no service's labels define the middleware `{name}`");
        let (first, options) = found.next().ok_or_else(undefined)?;
        match found.find(|(_, other)| other != options) {
            Some((second, _)) => Err(format!("{first} and {second} define `{name}` differently")),
            None => Ok((first, options)),
        }
    }
}

/// The options of one kind of middleware. Any that is left unread is unsupported.
struct Fields<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Fields<'a> {
    fn take(&mut self, key: &str) -> Option<&'a str> {
        self.0.remove(key).filter(|value| !value.is_empty())
    }

    fn flag(&mut self, key: &str) -> Result<bool, String> {
        self.take(key).map_or(Ok(false), boolean)
    }

    fn need(&mut self, key: &str) -> Result<&'a str, String> {
        self.take(key).ok_or_else(|| format!("`{key}` is missing"))
    }

    fn names(&mut self, key: &str) -> Vec<String> {
        list(self.take(key).unwrap_or_default()).map(str::to_ascii_lowercase).collect()
    }

    fn under(&mut self, prefix: &str) -> Vec<(String, String)> {
        let taken = self.0.extract_if(.., |key, _| key.starts_with(prefix));
        taken.map(|(key, value)| (key[prefix.len()..].into(), value.into())).collect()
    }
}

fn read(owner: &ServiceName, options: &Options) -> Steps {
    let first = options.keys().next().map_or("", String::as_str);
    let kind = first.split('.').next().unwrap_or_default();
    let own = options.iter().map(|(key, value)| {
        let option = key.strip_prefix(kind).and_then(|it| it.strip_prefix('.'));
        // As in `compress=true`.
        let option = option.or((key == kind).then_some(""));
        Ok((option.ok_or_else(|| unsupported(key))?, *value))
    });
    let mut fields = Fields(own.collect::<Result<_, String>>()?);
    let steps = match kind {
        "basicauth" => vec![basic_auth(&mut fields)?],
        "headers" => headers(&mut fields)?,
        "redirectscheme" if fields.take("scheme") == Some("https") => vec![Step::RequireHttps {
            host: None,
            port: fields.take("port").map(number).transpose()?,
            is_permanent: fields.flag("permanent")?,
        }],
        "stripprefix" => {
            fields.take("forceslash");
            let prefixes: Vec<_> = list(fields.need("prefixes")?).map(decode_path).collect();
            prefixes.iter().try_for_each(|it| check_path(it))?;
            vec![Step::StripPrefix(prefixes)]
        }
        "ipallowlist" | "ipwhitelist" => {
            let networks = list(fields.need("sourcerange")?).map(parse_network);
            vec![Step::Allow(networks.collect::<Result<_, _>>()?)]
        }
        "buffering" => {
            let bytes = number(fields.need("maxrequestbodybytes")?)?;
            Vec::from_iter((bytes > 0).then_some(Step::MaxBody(bytes)))
        }
        "forwardauth" => vec![forward_auth(&owner.project, &mut fields)?],
        "ratelimit" => Vec::from_iter(rate_limit(&mut fields)?),
        "compress" => Vec::from_iter(compress(&mut fields)?),
        "redirectregex" => {
            let pattern = fields.need("regex")?;
            compile_pattern(pattern)?;
            vec![Step::RedirectMatching {
                pattern: pattern.into(),
                replacement: fields.need("replacement")?.into(),
                is_permanent: fields.flag("permanent")?,
            }]
        }
        _ => return Err(unsupported(first)),
    };
    fields.0.keys().next().map_or(Ok(steps), |key| Err(unsupported(&format!("{kind}.{key}"))))
}

fn basic_auth(fields: &mut Fields) -> Result<Step, String> {
    if fields.take("usersfile").is_some() {
        return Err("`usersfile` is not supported; use `users`".into());
    }
    let users = list(fields.need("users")?).collect::<Vec<_>>().join("\n");
    password_hashes(&users)?;
    let (realm, user_header) =
        (fields.take("realm").unwrap_or("traefik"), fields.take("headerfield"));
    check_header(user_header.unwrap_or("realm"), realm)?;
    Ok(Step::BasicAuth(BasicAuth {
        users: SecretSource::Inline(users),
        realm: realm.into(),
        removes_header: fields.flag("removeheader")?,
        user_header: user_header.map(String::from),
    }))
}

/// The address's host stands for a service of `project`, by its name or an alias.
fn forward_auth(project: &str, fields: &mut Fields) -> Result<Step, String> {
    let address = fields.need("address")?.parse::<http::Uri>().ok();
    let address = address
        .filter(|it| it.scheme_str() == Some("http"))
        .ok_or("`address` must be that of a service in the mesh, such as http://sso:9091/verify")?;
    let query = address.query().map(|it| format!("?{it}")).unwrap_or_default();
    let at = ForwardAuth {
        service: ServiceName::new(project, address.host().unwrap_or_default()),
        port: Some(address.port_u16().unwrap_or(80)),
        path: format!("{}{query}", address.path()),
        headers: fields.names("authresponseheaders"),
    };
    at.check()?;
    // The setting `trusted-proxies` decides whose forwarding headers are trusted. An answer's body
    // is streamed, and its `Location` is always left as it is.
    for key in ["trustforwardheader", "maxresponsebodysize", "preservelocationheader"] {
        fields.take(key);
    }
    let cookies = list(fields.take("addauthcookiestoresponse").unwrap_or_default());
    Ok(Step::Login(Login {
        at,
        request_headers: fields.names("authrequestheaders"),
        cookies: Some(cookies.map(String::from).collect()),
        pool: None,
    }))
}

fn rate_limit(fields: &mut Fields) -> Result<Option<Step>, String> {
    let period = |text: &str| {
        let seconds = text.parse().map(Duration::from_secs);
        seconds.or(humantime::parse_duration(text)).map_err(|_| format!("{text:?} is no duration"))
    };
    let limit = RateLimit {
        requests: fields.take("average").map_or(Ok(0), number)?,
        per: fields.take("period").map_or(Ok(Duration::from_secs(1)), period)?,
        burst: fields.take("burst").map_or(Ok(1), number)?.max(1),
    };
    // In Traefik an average of zero is no limit.
    (limit.requests > 0).then(|| limit.check().map(|()| Step::RateLimit(limit))).transpose()
}

fn compress(fields: &mut Fields) -> Result<Option<Step>, String> {
    let is_on = fields.take("").map_or(Ok(true), boolean)?;
    let mut compression = Compression {
        included: fields.names("includedcontenttypes"),
        excluded: fields.names("excludedcontenttypes"),
        ..Compression::default()
    };
    if let Some(bytes) = fields.take("minresponsebodybytes") {
        compression.min_bytes = number(bytes)?;
    }
    if let Some(names) = fields.take("encodings") {
        compression.encodings = list(names).map(str::parse).collect::<Result<_, _>>()?;
    }
    Ok(is_on.then_some(Step::Compress(compression)))
}

fn headers(fields: &mut Fields) -> Steps {
    const FIXED: [(&str, &str, &str); 4] = [
        ("framedeny", "x-frame-options", "DENY"),
        ("contenttypenosniff", "x-content-type-options", "nosniff"),
        ("browserxssfilter", "x-xss-protection", "1; mode=block"),
        ("accesscontrolallowcredentials", "access-control-allow-credentials", "true"),
    ];
    const GIVEN: [(&str, &str); 8] = [
        ("customframeoptionsvalue", "x-frame-options"),
        ("custombrowserxssvalue", "x-xss-protection"),
        ("contentsecuritypolicy", "content-security-policy"),
        ("contentsecuritypolicyreportonly", "content-security-policy-report-only"),
        ("referrerpolicy", "referrer-policy"),
        ("permissionspolicy", "permissions-policy"),
        ("featurepolicy", "feature-policy"),
        ("accesscontrolexposeheaders", "access-control-expose-headers"),
    ];
    let (request, mut response) =
        (fields.under("customrequestheaders."), fields.under("customresponseheaders."));
    for (key, name, value) in FIXED {
        response.extend(fields.flag(key)?.then(|| (name.into(), value.into())));
    }
    for (key, name) in GIVEN {
        response.extend(fields.take(key).map(|value| (name.into(), value.into())));
    }
    response.extend(strict_transport(fields)?);
    let cors = cors(fields, &response)?;
    let all = request.iter().chain(&response).chain(&cors.preflight_headers);
    all.into_iter().try_for_each(|(name, value)| check_header(name, value))?;

    // The setting `trusted-proxies` decides whose forwarded scheme is trusted.
    fields.under("sslproxyheaders.");
    let (is_permanent, is_temporary) =
        (fields.flag("sslredirect")?, fields.flag("ssltemporaryredirect")?);
    let host = fields.take("sslhost").map(str::to_ascii_lowercase);
    host.as_deref().map_or(Ok(()), check_origin)?;
    let redirect = Step::RequireHttps { host, port: None, is_permanent: !is_temporary };
    let steps = [
        (is_permanent || is_temporary).then_some(redirect),
        (cors != Cors::default()).then_some(Step::Cors(cors)),
        (!request.is_empty()).then_some(Step::RequestHeaders(request)),
        (!response.is_empty()).then_some(Step::ResponseHeaders(response)),
    ];
    Ok(steps.into_iter().flatten().collect())
}

fn strict_transport(fields: &mut Fields) -> Result<Option<(String, String)>, String> {
    // Browsers ignore the header over plain HTTP, so it may as well always be sent.
    fields.take("forcestsheader");
    let seconds: u64 = fields.take("stsseconds").map_or(Ok(0), number)?;
    let subdomains = if fields.flag("stsincludesubdomains")? { "; includeSubDomains" } else { "" };
    let preload = if fields.flag("stspreload")? { "; preload" } else { "" };
    let value = format!("max-age={seconds}{subdomains}{preload}");
    Ok((seconds > 0).then(|| ("strict-transport-security".into(), value)))
}

fn cors(fields: &mut Fields, response: &[(String, String)]) -> Result<Cors, String> {
    let given = [
        ("accesscontrolallowmethods", "access-control-allow-methods"),
        ("accesscontrolallowheaders", "access-control-allow-headers"),
        ("accesscontrolmaxage", "access-control-max-age"),
    ];
    let given =
        given.into_iter().filter_map(|(key, name)| Some((name.into(), fields.take(key)?.into())));
    let credentials =
        response.iter().filter(|(name, _)| name == "access-control-allow-credentials");
    let preflight_headers = given.chain(credentials.cloned()).collect();
    let origins = list(fields.take("accesscontrolalloworiginlist").unwrap_or_default());
    Ok(Cors {
        origins: origins.map(String::from).collect(),
        preflight_headers,
        varies: fields.flag("addvaryheader")?,
    })
}
