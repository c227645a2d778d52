-- What HAProxy's own rules cannot do for a Gateway or an Ingress. All that is a tenant's comes as data, from the maps.
-- model/match.py has the order of the rules, and haproxy/maps.py the form of the entries.

local paths = Map.new("paths.map", Map._beg)
local lists = Map.new("conditions.map", Map._str)
local guards = Map.new("guards.map", Map._str)

-- What one regular expression, and all those of one request, may cost.
local REGEX_LIMITS = "(*LIMIT_MATCH=10000)"
local LONGEST_SUBJECT = 4096
local REGEX_BYTES_PER_REQUEST = 65536
local MOST_CACHED = 20000
local MOST_MIRRORED = 256 -- copies on their way to one backend

-- Raised to end a request with that status.
local TOO_COSTLY, REPLACED, AMBIGUOUS = {status = 500}, {status = 503}, {status = 403}

local function split(text, separator)
    local words = {}
    for word in text:gmatch("[^" .. separator .. "]+") do
        words[#words + 1] = word
    end
    return words
end

local function byte_of(digits)
    return string.char(tonumber(digits, 16))
end

local function from_hex(text)
    return (text:gsub("%x%x", byte_of))
end

-- An entry's name is its digest, so what is cached is never out of date.
local cache, cached = {}, 0
local function remembered(name, read)
    local value = cache[name]
    if not value then
        value = read(name)
        if cached >= MOST_CACHED then
            cache, cached = {}, 0
        end
        cache[name], cached = value, cached + 1
    end
    return value
end

local function entry(name)
    return lists:lookup(name) or error(REPLACED)
end

local function compiled(pattern)
    local ok, regex = Regex.new(REGEX_LIMITS .. pattern, true)
    return ok and regex or nil
end

local function read_condition(name)
    local subject, key, test, value = entry(name):match("^(%a+):(%x*):(%a+):(%x*)$")
    local condition = {subject = subject, key = from_hex(key), test = test, value = from_hex(value)}
    if test == "regex" then
        condition.matches = compiled("^(?:" .. condition.value .. ")\\z")
        condition.differs = compiled("^(?!(?:" .. condition.value .. ")\\z)")
    end
    return condition
end

local function read_list(name)
    local list = {}
    for number = 1, tonumber(name:match("x(%d+)$")) do
        local conditions, rule = entry(name .. "|" .. number):match("^([^|]*)|(.*)$")
        local item = {rule = rule}
        for place, condition in ipairs(split(conditions, ",")) do
            item[place] = remembered(condition, read_condition)
        end
        list[number] = item
    end
    return list
end

local function unquoted(text)
    return (text:gsub("%+", " "):gsub("%%(%x%x)", byte_of))
end

local subjects = {}

function subjects.path(request)
    return request.path
end

function subjects.method(request)
    return request.txn.f:method()
end

function subjects.header(request, name)
    request.headers = request.headers or request.txn.http:req_get_headers()
    local values = request.headers[name]
    return values and table.concat(values, ",", 0, #values)
end

function subjects.cookie(request, name)
    for key, value in (subjects.header(request, "cookie") or ""):gmatch("([^;, =]+)=([^;,]*)") do
        if key == name then
            return value
        end
    end
end

function subjects.query(request, name)
    if not request.query then
        request.query = {}
        for key, value in request.txn.sf:query():gmatch("([^&=]*)=?([^&]*)&?") do
            key = unquoted(key)
            request.query[key] = request.query[key] or unquoted(value)
        end
    end
    return request.query[name]
end

-- PCRE reports a match that reached its limit as no match. That must not send the request on to a broader rule.
local function matches_regex(request, condition, text)
    request.regex_bytes = request.regex_bytes + #text + 16
    if condition.matches and condition.differs and #text <= LONGEST_SUBJECT
        and request.regex_bytes <= REGEX_BYTES_PER_REQUEST then
        if condition.matches:exec(text) then
            return true
        elseif condition.differs:exec(text) then
            return false
        end
    end
    error(TOO_COSTLY)
end

local function meets(request, item)
    for _, condition in ipairs(item) do
        local text, is_met = subjects[condition.subject](request, condition.key), false
        if text and condition.test == "regex" then
            is_met = matches_regex(request, condition, text)
        elseif text and condition.test == "under" then
            is_met = (text .. "/"):sub(1, #condition.value + 1) == condition.value .. "/"
        else
            is_met = text == condition.value
        end
        if not is_met then
            return false
        end
    end
    return true
end

local function first_met(request, value)
    for name in value:match("^[^;]*"):gmatch("%w+") do
        for _, item in ipairs(remembered(name, read_list)) do
            if meets(request, item) then
                return item.rule
            end
        end
    end
end

local function rule_for(request, sites, path)
    request.path = path
    for _, site in ipairs(sites) do
        local value = paths:lookup(site .. ":" .. path .. "/?")
        if value and value:sub(1, 1) ~= "?" then
            return value
        end
        local rule = value and first_met(request, value)
        if rule then
            return rule
        end
    end
end

local function normal_escape(digits)
    local character = byte_of(digits)
    return character:match("[%w._~-]") and character or "%" .. digits:upper()
end

-- How a lax server may read the path.
local function loosened(path)
    local segments = {}
    local flat = path:gsub("%%2F", "/"):gsub("%%5C", "/"):gsub("\\", "/"):gsub(";[^/]*", "")
    for segment in flat:gmatch("[^/]+") do
        if segment == ".." or segment:find("%00", 1, true) then
            error(AMBIGUOUS)
        end
        segments[#segments + 1] = segment ~= "." and "/" .. segment or nil
    end
    return table.concat(segments) .. ((flat:match("/%.?$") or #segments == 0) and "/" or "")
end

local function find_rule(txn, door)
    local sites, is_guarded = {door .. (txn:get_var("txn.host") or "")}, false
    for place, site in ipairs(split(txn:get_var("txn.sites"), ";")) do
        sites[#sites + 1] = place > 2 and door .. site or nil
    end
    local request = {txn = txn, regex_bytes = 0}
    local path = (txn:get_var("txn.path") or ""):gsub("%%(%x%x)", normal_escape)
    local rule = rule_for(request, sites, path)
    for _, site in ipairs(sites) do
        is_guarded = is_guarded or guards:lookup(site)
    end
    local loose = is_guarded and loosened(path) or path
    local other = loose ~= path and rule_for(request, sites, loose)
    if rule and other and other ~= rule then
        error(AMBIGUOUS)
    end
    return rule
end

-- Sets txn.rule, or txn.refusal, or neither. An error leaves no rule, so the request goes nowhere.
core.register_action("find_rule", {"http-req"}, function(txn, door)
    txn:unset_var("txn.rule")
    local ok, result = pcall(find_rule, txn, door)
    if not ok and result == REPLACED then
        ok, result = pcall(find_rule, txn, door)
    end
    if not ok then
        txn:set_var("txn.refusal", type(result) == "table" and result.status or 500)
    elseif result then
        txn:set_var("txn.rule", result)
    end
end, 1)

-- For an Ingress. The variable `result` names the lists of maps.py, and becomes the rule that is met, if any.
core.register_action("choose", {"http-req"}, function(txn, result, path)
    local value = txn:get_var(result)
    txn:unset_var(result)
    local ok, rule = pcall(first_met, {txn = txn, regex_bytes = 0, path = txn:get_var(path) or ""}, value)
    if not ok then
        txn:set_var("txn.refusal", 500)
    elseif rule then
        txn:set_var(result, rule)
    end
end, 2)

local mirrored = {}

local function send(socket_name, message)
    local socket = core.tcp()
    socket:settimeout(10)
    if socket:connect(socket_name) and socket:send(message) then
        socket:receive("*l")
    end
    socket:close()
end

local FRAMING = {connection = true, ["content-length"] = true, expect = true, ["transfer-encoding"] = true, upgrade = true}

-- The copy goes to a frontend of this process. The request does not wait for it, and a slow mirror loses copies.
core.register_action("mirror", {"http-req"}, function(txn, backend)
    if (mirrored[backend] or 0) >= MOST_MIRRORED then
        return
    end
    local body = txn.sf:req_body()
    local lines = {txn.sf:method() .. " " .. txn.sf:pathq() .. " HTTP/1.1"}
    for name, values in pairs(txn.http:req_get_headers()) do
        for place = 0, FRAMING[name] and -1 or #values do
            lines[#lines + 1] = name .. ": " .. values[place]
        end
    end
    lines[#lines + 1] = "content-length: " .. #body
    lines[#lines + 1] = "x-mirror-rule: " .. backend .. ";1;" .. txn:get_var("txn.rule"):match("^[^;]*;[^;]*;([^;]*)")
    local socket_name = "abns@service-exporter-mirror-" .. txn.sf:fe_name()
    local message = table.concat(lines, "\r\n") .. "\r\n\r\n" .. body
    mirrored[backend] = (mirrored[backend] or 0) + 1
    core.register_task(function()
        pcall(send, socket_name, message)
        mirrored[backend] = mirrored[backend] > 1 and mirrored[backend] - 1 or nil
    end)
end, 1)

local LARGEST_PAGE = 30000 -- with its headers, since it must fit in one buffer

-- Raises an error for an answer that is too large, or does not say where it ends.
local function read_page(socket)
    local room = LARGEST_PAGE
    local function take(amount)
        assert(amount == "*l" or amount <= room)
        local text = assert(socket:receive(amount))
        room = room - #text - 2
        assert(room >= 0)
        return text
    end
    local page = {status = assert(tonumber(take("*l"):match("^HTTP/1.%d ([2-5]%d%d)"))), headers = {}}
    local framing = {}
    for line in function() return take("*l"):match("^.+") end do
        local name, value = line:match("^([^:]+): *(.*)")
        local headers = FRAMING[name:lower()] and framing or page.headers
        headers[name:lower()] = headers[name:lower()] or {}
        table.insert(headers[name:lower()], value)
    end
    local chunks = {}
    if framing["transfer-encoding"] then
        for size in function() return tonumber(take("*l"):match("^0*([1-9a-fA-F]%x*)") or "", 16) end do
            chunks[#chunks + 1] = take(size)
            take("*l")
        end
    elseif framing["content-length"][1] ~= "0" then
        chunks[1] = take(tonumber(framing["content-length"][1]))
    end
    page.body = table.concat(chunks)
    return page
end

-- Answers with the page that `backend` gives. If there is none to be had, the request goes on as it was.
core.register_action("error_page", {"http-req", "http-res"}, function(txn, backend, status)
    local object = txn:get_var("txn.rule"):match("^[^;]*;[^;]*;([^;]*)")
    local namespace, ingress = object:match("^[^/]*/([^/]*)/(.*)")
    local lines = {
        "GET / HTTP/1.1",
        "host: " .. txn:get_var("txn.host"),
        "connection: close",
        "x-code: " .. (status ~= "0" and status or txn.sf:status()),
        "x-format: " .. (txn:get_var("txn.page_format") or ""),
        "x-original-uri: " .. (txn:get_var("txn.page_uri") or ""),
        "x-request-id: " .. (txn:get_var("txn.page_id") or ""),
        "x-namespace: " .. namespace,
        "x-ingress-name: " .. ingress,
        "x-forwarded-for: " .. txn.sf:src(),
        "x-mirror-rule: " .. backend .. ";1;" .. object,
    }
    local socket, page = core.tcp(), nil
    socket:settimeout(5)
    if socket:connect("abns@service-exporter-mirror-" .. txn.sf:fe_name())
        and socket:send(table.concat(lines, "\r\n") .. "\r\n\r\n") then
        local ok, result = pcall(read_page, socket)
        page = ok and result
    end
    socket:close()
    if page then
        txn:done(txn:reply(page))
    end
end, 2)
